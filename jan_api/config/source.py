"""Finds and loads the config file, and tells when it, or another file that is followed, has changed."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from jan_api.config.rules import find_problems, tidy
from jan_api.config.schema import Config
from jan_api.config.tables import TableReader
from jan_api.errors import ConfigError

Stamp = tuple[int, ...] | None


@dataclass(frozen=True)
class ConfigSource:
    """Where the config comes from, so that it can be loaded again when the file changes.

    It is made once, before the workers are forked, and never changes.
    """

    path: Path
    # A file that was asked for by name must exist; the one in the user's folder need not.
    required: bool = True
    # Lays the command line over each version of the file.
    adjust: Callable[[Config], Config] = lambda config: config

    @classmethod
    def find(cls, option: str | Path | None = None) -> "ConfigSource":
        if named := option or os.environ.get("JAN_API_CONFIG"):
            return cls(Path(named).expanduser().absolute())
        return cls(platformdirs.user_config_path("jan-api") / "config.toml", required=False)

    def load(self, needs: Sequence[str] = ("",)) -> Config:
        """`needs` lists the keys, by prefix, whose variables must be set. Others keep their `${NAME}`."""
        reader = TableReader(self.path.parent, needs)
        config = reader.read(self._parse(), Config)
        if reader.problems:
            raise self.error(*reader.problems)
        config = tidy(config, self.path.parent)
        if problems := list(find_problems(config)):
            raise self.error(*problems)
        return self.adjust(config)

    def refuse_if_blank(self) -> None:
        if not self._parse():
            state = "is empty" if self.path.exists() else "is gone"
            raise self.error(f"{state}; restore it, or restart to serve the defaults")

    def error(self, *problems: str) -> ConfigError:
        return ConfigError(*(f"{self.path}: {problem}" for problem in problems))

    def _parse(self) -> dict[str, object]:
        try:
            text = self.path.read_text(encoding="utf-8-sig")
            return tomllib.loads(text)
        except FileNotFoundError:
            if self.required:
                raise self.error("no such file; correct the path, or write it with `jan-api init`") from None
            return {}
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None
        except UnicodeDecodeError:
            raise self.error("is not UTF-8 text; save it as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise self.error(f"is not valid TOML: {error}{_name_lookalike(text, str(error))}") from None


def _name_lookalike(text: str, error: str) -> str:
    """Text copied from a page has no-break spaces and curly quotes, which look right in an editor."""
    if not (place := re.search(r"line (\d+), column (\d+)", error)):
        return ""
    character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    if character.isascii() or character.isalnum():
        return ""
    return f"; that is a {unicodedata.name(character, 'control character').lower()}, so retype it in ASCII"


def stamp_of(path: Path) -> Stamp:
    """Changes whenever the file, its owner or its mode does. None if it cannot be seen."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FollowedFile:
    """A file that one thread polls for changes. Make it just before reading the file for the first time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read = self._seen = stamp_of(path)

    def has_changed(self) -> bool:
        """True once for each version. An editor saves in steps, so a version has to stay for one poll."""
        previous, self._seen = self._seen, stamp_of(self.path)
        has_settled = self._seen == previous
        if has_settled and self._seen != self._read:
            self._read = self._seen
            return True
        return False

    def forget(self) -> None:
        """Makes the present version count as new."""
        self._read = ()
