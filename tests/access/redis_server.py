"""A real Redis, on a free port, that keeps nothing on disk."""

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support import kit
from tests.support.processes import Service, free_port

PASSWORD = "redis-password"


class RedisServer(Service):
    def __init__(self, folder, port=None):
        self.port = port or free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        options = ["--bind", "127.0.0.1", "--port", self.port, "--requirepass", PASSWORD, "--save", ""]
        super().__init__([kit.program("redis-server"), *options], folder / "redis.log", cwd=folder)
        self.client = redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 0))
        self.wait_until(self._answers, "Redis to answer")

    def restart_empty(self):
        self.kill()
        self.__init__(self.log_path.parent, self.port)

    def kill(self):
        self.client.close()
        super().kill()

    def _answers(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
