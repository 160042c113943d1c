"""The config that was last applied, for a worker that starts while the file is broken."""

import mmap
import pickle

from jan_api.config.schema import Config

# Pages that are never written cost nothing.
_BYTES = 64 * 2**20


class LastGood:
    """Made before the fork. It is shared memory and not a file, because the config holds keys."""

    def __init__(self, config: Config) -> None:
        self._memory = mmap.mmap(-1, _BYTES)
        self.save(config, key_required=False)

    def save(self, config: Config, *, key_required: bool) -> None:
        """Workers that save at once write the same bytes."""
        data = pickle.dumps((config, key_required))
        self._memory[: len(data)] = data

    def load(self) -> tuple[Config, bool]:
        """The config, and whether the gateway has ever had a key."""
        config, key_required = pickle.loads(self._memory)
        return config, key_required
