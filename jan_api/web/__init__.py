"""The Flask app: guards, a blueprint per dialect, and the operator's routes."""
