"""What the end-to-end tests of access do again and again."""

from tests.support.gateway import HI

OPERATOR_KEY = "operator-secret"
KEYED = f'[server]\napi_key = "{OPERATOR_KEY}"\n'
BODIES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/messages": {"messages": HI, "max_tokens": 64},
    "/v1/responses": {"input": "Hi"},
}


def add_key(gateway, name, *options):
    result = gateway.cli("keys", "add", name, *options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def ask(gateway, route, model="model", *, key=None, stream=False):
    """A streamed reply is returned open, with its body still to be read."""
    return gateway.post(route, {"model": model, "stream": stream, **BODIES[route]}, key=key, stream=stream)


def held(steps, gate, after=2):
    """The steps of a stream that pauses, with some output sent, until `gate` is set."""
    return [*steps[:after], gate, *steps[after:]]


def message(reply):
    return reply.json()["error"]["message"]
