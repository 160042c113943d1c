"""Talks to the gateway that a config describes."""

import contextlib
import os
from typing import Any

import click
import requests

from jan_api.config.address import local_url
from jan_api.config.source import ConfigSource

_NO_KEY = "\nExport a key as JAN_API_KEY, or name the gateway's config with --config."


class RunningGateway:
    def __init__(self, source: ConfigSource) -> None:
        self.config = source.load(needs=("server.host", "server.port", "server.prefix", "server.api_key"))
        self.url = local_url(self.config.server.host, self.config.server.port)

    def admin_key(self) -> str | None:
        """For the command's own use. It must never stand in for the key that an agent gets."""
        key = self.config.server.api_key or os.environ.get("JAN_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise click.ClickException("JAN_API_KEY holds characters that no key has; paste it again.")
        return key or None

    def ask(self, method: str, path: str, *, key: str | None = None, body: object = None) -> Any:
        """The JSON answer, asked for with `key` or else with none. Any failure ends the command."""
        with requests.Session() as session:
            # A proxy or netrc entry must not see or replace the key.
            session.trust_env = False
            try:
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                reply = session.request(
                    method, self.url + path, headers=headers, json=body, timeout=30, allow_redirects=False
                )
            except (requests.RequestException, ValueError):
                raise click.ClickException(
                    f"No gateway is running at {self.url}. Start one with `jan-api serve`, "
                    "or name its config with --config."
                ) from None
        return self._read(reply, key)

    def _read(self, reply: requests.Response, key: str | None) -> Any:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            # llama-server and Jan answer on some of the same routes, but without this header.
            if "x-request-id" in reply.headers:
                if reply.ok:
                    return reply.json()
                said = reply.json()["error"]["message"]
                fix = _NO_KEY if reply.status_code == 401 and not key else ""
                raise click.ClickException(f"The gateway at {self.url} said: {said}{fix}")
        raise click.ClickException(f"Something other than jan-api answers at {self.url}.")
