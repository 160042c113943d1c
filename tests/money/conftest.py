from tests.access.conftest import redis_server  # noqa: F401
from tests.tools.conftest import start_module_mcp  # noqa: F401
