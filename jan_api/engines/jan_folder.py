"""Finds the Jan app's data folder. Nothing here or elsewhere writes to it."""

import logging
import os
from pathlib import Path

import msgspec
import platformdirs

log = logging.getLogger("jan_api")


class _Settings(msgspec.Struct):
    data_folder: str | None = None


def find_jan_folder(configured: Path | None) -> Path | None:
    """The folder that the config names, else the one that Jan itself would use; None if it is not there."""
    named = configured or os.environ.get("JAN_DATA_FOLDER") or _moved_folder()
    folder = Path(os.path.expanduser(named or platformdirs.user_data_path("Jan") / "data")).absolute()
    return folder if os.path.isdir(folder) else None


def _moved_folder() -> Path | None:
    """Jan records a move of its folder in settings.json, which older versions kept in other places."""
    for base in (platformdirs.user_data_path(), platformdirs.user_config_path()):
        for path in (base / "Jan/settings.json", base / "jan.ai.app/settings.json"):
            try:
                settings = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_Settings)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, ValueError) as error:
                log.warning("%s cannot be read (%s); set server.jan_data_dir to Jan's folder", path, error)
                continue
            if settings.data_folder:
                return path.parent / os.path.expanduser(settings.data_folder)
    return None
