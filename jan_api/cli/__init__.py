"""The commands of `jan-api`."""
