"""Serving under gunicorn: its settings, our worker, draining."""
