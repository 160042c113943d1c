from functools import partial

import pytest

from tests.dialects.clients import CLIENTS
from tests.dialects.codecs import seen_by

_WAYS = {
    f"{client}-{'streamed' if stream else 'whole'}": (client, stream)
    for client in CLIENTS
    for stream in (1, 0)
}


@pytest.fixture(params=_WAYS)
def seen(request):
    """What each client makes of an upstream's answer, whether it streams or not."""
    client, stream = _WAYS[request.param]
    return partial(seen_by, client, stream=bool(stream))
