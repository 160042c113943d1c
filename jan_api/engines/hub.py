"""Hugging Face's names, and its cache. Importing huggingface_hub for these would slow every start."""

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

_REPO = r"\w[\w.-]*/[\w.-]+"
_NAME = re.compile(
    rf"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)?(?P<repo>{_REPO})"
    r"(?::(?P<tag>[^?#]+)|/(?:blob|resolve|tree)/(?P<revision>[^/?#]+)(?:/(?P<path>[^?#]+))?)?"
    r"/?(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.ASCII | re.IGNORECASE,
)


class HubName(NamedTuple):
    """A model on Hugging Face, as a user has named it."""

    repo: str
    # A quantisation, or a file or folder in the repo. Empty leaves the choice to us.
    tag: str = ""
    revision: str = "main"

    def matches(self, model_id: str, location: str) -> bool:
        """Whether it names the model that has this id and file."""
        repo, _, tag = model_id.lower().partition(":")
        wanted = self.tag.lower()
        is_tagged = wanted in ("", tag, tag.removeprefix("ud-")) or location.lower().endswith(f"/{wanted}")
        return repo == self.repo.lower() and is_tagged


def read_hub_name(text: str) -> HubName | None:
    """OWNER/NAME, perhaps with :QUANT, or the address of a repo or of one of its files."""
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    text = text.strip().removeprefix(f"{endpoint}/") if endpoint else text.strip()
    if not (match := _NAME.fullmatch(text)) or match["repo"].lower().startswith(
        ("hf.co/", "huggingface.co/")
    ):
        return None
    shown = parse_qs(match["query"] or "").get("show_file_info", [""])[0]
    tag = (match["tag"] or unquote(match["path"] or "") or shown).strip("/")
    return HubName(match["repo"], "" if tag == "latest" else tag, unquote(match["revision"] or "main"))


def is_repo(location: str) -> bool:
    return bool(re.fullmatch(_REPO, location, re.ASCII))


def cache_folder() -> Path:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(os.path.expanduser(named or f"{home}/hub")).absolute()


def folder_of(repo: str) -> Path:
    """It has each file once in `blobs`, and a link to it in a folder of `snapshots` for each revision."""
    return cache_folder() / f"models--{repo.replace('/', '--')}"


@contextlib.contextmanager
def alone_in(folder: Path, on_busy: Callable[[], None]) -> Iterator[None]:
    """Holds a repo's folder against our other commands. It waits for them, unless `on_busy` raises."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(folder / "blobs", os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_busy()
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def repo_in(folder: Path) -> str:
    """Empty for a folder of the cache that holds no model's repo."""
    kind, *parts = folder.name.split("--")
    return "/".join(parts) if kind == "models" and len(parts) == 2 else ""


def in_units(size: int) -> str:
    """As Hugging Face shows the size of a file."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"
