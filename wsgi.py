"""The WSGI entry point: JAN_API_CONFIG=config.toml gunicorn -c conf/gunicorn.conf.py wsgi:app"""

from jan_api.server.entry import app_from_environment

app = app_from_environment()
