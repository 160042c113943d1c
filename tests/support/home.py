"""A scratch home folder, so that no test reads or writes the real one."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
JAN_API = (sys.executable, "-m", "jan_api")


class Home:
    def __init__(self, path):
        self.path = path
        self.env = {
            "HOME": str(path),
            "XDG_CONFIG_HOME": str(path / ".config"),
            "XDG_DATA_HOME": str(path / ".local/share"),
            "XDG_CACHE_HOME": str(path / ".cache"),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
            "LANG": "C.UTF-8",
            "COLUMNS": "200",
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
        }

    def run(self, command, *, env=None, cwd=None, input="", timeout=60):
        """Runs to the end, with text output, in an environment that holds nothing of the real one."""
        return subprocess.run(
            [str(part) for part in command],
            env=self.env | (env or {}),
            cwd=cwd or self.path,
            input=input,
            capture_output=True,
            encoding="utf-8",
            timeout=timeout,
        )

    def cli(self, *args, **options):
        result = self.run([*JAN_API, *args], **options)
        assert "Traceback (most recent call last)" not in result.stderr, result.stderr
        return result
