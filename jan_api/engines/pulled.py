"""The record of each model that was pulled: which files it needs, and which of them are ours to delete."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from jan_api.engines.protocol import EngineKind


class Pulled(msgspec.Struct, frozen=True, kw_only=True):
    """One pulled model. It is written during the download, and is served once all its `files` are there."""

    format: int = 1
    id: str
    kind: EngineKind
    # The repo's folder in Hugging Face's cache, and the GGUF file or safetensors folder in that.
    folder: str
    location: str
    files: list[str]
    # The links, blobs and unfinished blobs that a pull made. Whatever was there before is someone else's.
    fetched: list[str]


class PulledModels:
    """The records in a data folder, each in a file of its own."""

    def __init__(self, data_dir: Path) -> None:
        self.folder = data_dir / "pulled"

    def paths(self) -> list[Path]:
        """The latest first."""
        dated = []
        for path in self.folder.glob("*.json"):
            with contextlib.suppress(OSError):
                dated.append((path.stat().st_mtime_ns, path))
        return [path for _, path in sorted(dated, reverse=True)]

    def __iter__(self) -> Iterator[Pulled]:
        for path in self.paths():
            with contextlib.suppress(OSError, ValueError):
                yield read_record(path)

    def claim(self, record: Pulled, paths: Iterable[str]) -> None:
        """Adds to what was fetched for it. An earlier version is still the one that is served."""
        known = self._known(record)
        self._save(replace(known, fetched=list(dict.fromkeys([*known.fetched, *paths]))))

    def complete(self, record: Pulled, needed: Collection[str]) -> None:
        """From now on this version is served. What was fetched for an earlier one in its folder goes."""
        fetched = self._known(record).fetched
        outdated = [it for it in fetched if it not in needed and Path(it).is_relative_to(record.folder)]
        self._save(replace(record, fetched=[it for it in fetched if it not in outdated]))
        if any(map(os.path.lexists, outdated)):
            self._delete(record, outdated)

    def remove(self, record: Pulled) -> int:
        """Deletes what was fetched for it and nothing else needs. Returns the bytes that are now free."""
        freed = self._delete(record, record.fetched)
        self._path(record.id).unlink()
        return freed

    def _known(self, record: Pulled) -> Pulled:
        return next((it for it in self if it.id == record.id), record)

    def _save(self, record: Pulled) -> None:
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        path = self._path(record.id)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(record)))
        draft.replace(path)

    def _delete(self, record: Pulled, names: Iterable[str]) -> int:
        shared = {name for other in self if other.id != record.id for name in other.fetched}
        ours = [Path(name) for name in names if name not in shared]
        # A file that has taken the place of a link is someone else's.
        for link in filter(os.path.islink, ours):
            link.unlink()
        blobs = [path for path in ours if path.parent.name == "blobs" and os.path.exists(path)]
        folders = {blob.parent.parent for blob in blobs} | {Path(record.folder)}
        linked, freed = {it.resolve() for folder in folders for it in folder.glob("snapshots/**/*")}, 0
        for blob in (path for path in blobs if path.resolve() not in linked):
            freed += blob.stat().st_size
            blob.unlink()
        for folder in folders:
            _tidy(folder)
        return freed

    def _path(self, model_id: str) -> Path:
        return self.folder / f"{hashlib.sha256(model_id.encode()).hexdigest()[:16]}.json"


def read_record(path: Path) -> Pulled:
    """Raises OSError or ValueError."""
    return msgspec.json.decode(path.read_bytes(), type=Pulled)


def _tidy(folder: Path) -> None:
    """Other programs take an empty snapshot, or a ref without one, for a damaged cache."""
    for inner in sorted(folder.glob("snapshots/*/**/"), reverse=True):
        with contextlib.suppress(OSError):
            inner.rmdir()
    for ref in folder.glob("refs/*"):
        if ref.is_file() and not (folder / "snapshots" / ref.read_text().strip()).exists():
            ref.unlink()
    if folder.exists() and all(path.is_dir() for path in folder.rglob("*")):
        shutil.rmtree(folder)
