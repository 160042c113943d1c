import pytest

from tests.dialects.clients import CLIENTS


@pytest.fixture(params=CLIENTS)
def client(request):
    return request.param
