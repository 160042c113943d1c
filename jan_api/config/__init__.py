"""The config file: its types, and how it is found, read and checked."""
