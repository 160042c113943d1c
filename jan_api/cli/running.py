"""Talks to the gateway that a config describes."""

from typing import Any

import click
import requests

from jan_api.config.address import local_url
from jan_api.config.source import ConfigSource


class RunningGateway:
    def __init__(self, source: ConfigSource) -> None:
        self.config = source.load(needs=("server.host", "server.port", "server.prefix", "server.api_key"))
        self.url = local_url(self.config.server.host, self.config.server.port)

    def ask(self, method: str, path: str, *, key: str | None = None, body: object = None) -> Any:
        """The JSON answer, asked for with `key` or else the operator's. Any failure ends the command."""
        key = key or self.config.server.api_key
        with requests.Session() as session:
            # A proxy or netrc entry must not see or replace the key.
            session.trust_env = False
            try:
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                reply = session.request(
                    method, self.url + path, headers=headers, json=body, timeout=30, allow_redirects=False
                )
                answer = reply.json()
                if reply.ok:
                    return answer
                raise click.ClickException(f"The gateway at {self.url} said: {answer['error']['message']}")
            except (ValueError, LookupError, TypeError):
                raise click.ClickException(f"Something other than jan-api answers at {self.url}.") from None
            except requests.RequestException:
                raise click.ClickException(
                    f"No gateway is running at {self.url}. Start one with `jan-api serve`, "
                    "or name its config with --config."
                ) from None
