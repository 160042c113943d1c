"""Fetches a model from Hugging Face, into the cache that other programs share.

huggingface_hub makes the requests. Its own download cannot resume after a restart, so we write the cache.
"""

import contextlib
import hashlib
import io
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from jan_api.engines.gguf_files import (
    family_of,
    is_gguf,
    is_named_as_projector,
    quantisation_of,
    shards_of,
    stem_of,
)
from jan_api.engines.hub import HubName, alone_in, folder_of, in_units
from jan_api.engines.mlx_models import WEIGHTS
from jan_api.engines.protocol import EngineFailure, EngineKind
from jan_api.engines.pulled import Pulled, PulledModels

# What MLX reads. A repo often holds the same weights in several other formats.
_PATTERNS = ["*.json", WEIGHTS, "*.py", "*.model", "*.tiktoken", "*.txt", "*.jsonl", "*.jinja"]
# About four bits a weight lose little, and run on the most machines.
_PREFERRED = ("Q4_K_M", "UD-Q4_K_XL", "Q4_K_S", "MXFP4", "IQ4_XS", "Q4_0", "Q5_K_M")
_PLAIN_NAME = re.compile(r"[\w-]+", re.ASCII)
_LOOKUP_SECONDS = 60
PROGRESS_LINE = "Downloading "

# Bytes done, and in all.
Progress = Callable[[int, int], None]


class Choice(NamedTuple):
    """The files of one model in a repo. A GGUF's first shard is last, so nothing finds half a model."""

    id: str
    kind: EngineKind
    repo: str
    commit: str
    is_of_main: bool
    names: list[str]


class _File(NamedTuple):
    url: str
    size: int
    link: Path
    # Named for a digest of its contents.
    blob: Path

    @property
    def unfinished(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.pull.incomplete")

    @property
    def is_here(self) -> bool:
        return os.path.exists(self.link) or os.path.exists(self.blob)

    def bytes_here(self) -> int:
        with contextlib.suppress(OSError):
            return self.size if self.is_here else min(self.unfinished.stat().st_size, self.size)
        return 0


def choose(name: HubName, *, prefers_gguf: bool) -> Choice:
    """Asks for the repo's files. `prefers_gguf` decides for a repo that has safetensors too."""
    from huggingface_hub import HfApi

    with _explained(name.repo):
        info = HfApi().model_info(name.repo, revision=name.revision, timeout=_LOOKUP_SECONDS)
    names = [file.rfilename for file in info.siblings or ()]
    names = [it for it in names if not {"", ".", ".."} & set(it.split("/"))]
    # Hugging Face takes a name in any case, and the id should not depend on how it was typed.
    repo = info.id if str(info.id).lower() == name.repo.lower() else name.repo
    is_of_main = name.revision == "main"
    models = list(filter(_is_model, names))
    weights = [it for it in names if fnmatchcase(it, WEIGHTS)]
    if weights and not (models and (name.tag or prefers_gguf)):
        if name.tag and name.tag not in names:
            raise EngineFailure(f"{name.repo} has no GGUF files, so leave out `:{name.tag}`")
        rest = [it for it in names if "/" not in it and any(fnmatchcase(it, glob) for glob in _PATTERNS)]
        return Choice(repo, "mlx", repo, info.sha, is_of_main, sorted(rest, key=weights.__contains__))
    if not models:
        raise EngineFailure(f"{name.repo} has neither GGUF files nor safetensors weights")
    tags = _tags_of(models)
    model = _pick(repo, name.tag, tags)
    if absent := [shard for shard in shards_of(model) if shard not in names]:
        raise EngineFailure(f"{repo} lacks {absent[0]}, which is a part of that model")
    files = [*_projector(model, names), *reversed(shards_of(model))]
    return Choice(f"{repo}:{tags[model]}", "llama.cpp", repo, info.sha, is_of_main, files)


def _is_model(name: str) -> bool:
    """An importance matrix is a GGUF file too, and the models that were made with one often say so."""
    is_matrix = "imatrix" in name.lower() and not quantisation_of(name)
    return is_gguf(name) and not is_named_as_projector(name) and not is_matrix


def _tags_of(models: Sequence[str]) -> dict[str, str]:
    """What names each file: its quantisation, unless another has the same."""
    kinds = [quantisation_of(name) for name in models]
    pairs = zip(models, kinds, strict=True)
    return {name: kind if kind and kinds.count(kind) == 1 else stem_of(name) for name, kind in pairs}


def _pick(repo: str, asked: str, tags: dict[str, str]) -> str:
    wanted = stem_of(asked).upper() or min(map(quantisation_of, tags), key=_distance_from_preferred)
    by_file = [it for it in tags if wanted in (stem_of(it).upper(), stem_of(os.path.basename(it)).upper())]
    by_kind = [it for it in tags if wanted in (quantisation_of(it), os.path.dirname(it).upper() or None)]
    found = by_file or by_kind or [it for it in tags if quantisation_of(it) == f"UD-{wanted}"]
    if not found:
        raise EngineFailure(f"{repo} has no `{asked}`; it has {_listed(tags.values())}")
    if len(found) > 1:
        raise EngineFailure(
            f"{repo} has several models; add one of these: {_listed(tags[it] for it in found)}"
        )
    return found[0]


def _listed(tags: Iterable[str]) -> str:
    return ", ".join(f":{tag}" for tag in tags)


def _distance_from_preferred(quantisation: str) -> tuple[int, int]:
    """After the usual ones come those with the fewest bits from four up, and then the best of the rest."""
    if quantisation in _PREFERRED:
        return 0, _PREFERRED.index(quantisation)
    bits = int(digits[0]) if (digits := re.search(r"\d+", quantisation)) else 99
    return (1, bits) if bits >= 4 else (2, -bits)


def _projector(model: str, names: Sequence[str]) -> list[str]:
    def merit(name: str) -> tuple[bool, bool, bool]:
        is_beside = os.path.dirname(name) == os.path.dirname(model)
        return family_of(name) == family_of(model), is_beside, quantisation_of(name) == "F16"

    projectors = [name for name in names if is_gguf(name) and is_named_as_projector(name)]
    return sorted(projectors, key=merit)[-1:]


class Download:
    """The fetching of one choice. Making it asks for the size of each file, and writes nothing.

    With `pulled`, each file is recorded there just before it is made, so that `rm` knows whose it is.
    """

    def __init__(self, choice: Choice, pulled: PulledModels | None = None) -> None:
        self.choice = choice
        self._pulled = pulled
        self._folder = folder_of(choice.repo)
        self._snapshot = self._folder / "snapshots" / _plain(choice.commit)
        self._files = [self._describe(name) for name in choice.names]
        self.size = sum(file.size for file in self._files)
        self._record = Pulled(
            id=choice.id,
            kind=choice.kind,
            folder=str(self._folder),
            location=str(self._snapshot if choice.kind == "mlx" else self._files[-1].link),
            files=[str(file.link) for file in self._files],
            fetched=[],
        )

    def bytes_missing(self) -> int:
        return self.size - sum(file.bytes_here() for file in self._files)

    def check_disk(self) -> None:
        existing = next(folder for folder in (self._folder, *self._folder.parents) if os.path.exists(folder))
        if (free := shutil.disk_usage(existing).free) < self.bytes_missing():
            raise EngineFailure(
                f"{self.choice.id} needs {in_units(self.bytes_missing())} of disk, and {existing} has "
                f"{in_units(free)} free. Make room, or set HF_HOME to a folder on another disk"
            )

    def run(self, on_progress: Progress) -> Path:
        """Goes on from where an earlier one stopped. Returns the folder that has the files."""
        with _explained(self.choice.repo):
            (self._folder / "blobs").mkdir(parents=True, exist_ok=True)
            with alone_in(self._folder, self._say_why_it_waits):
                self._fetch_all(lambda: on_progress(self.size - self.bytes_missing(), self.size))
        return self._snapshot

    def _say_why_it_waits(self) -> None:
        print(f"Waiting for another download from {self.choice.repo}", file=sys.stderr)

    def _fetch_all(self, on_write: Callable[[], None]) -> None:
        paths = {str(path) for file in self._files for path in (file.link, file.blob)}
        # What was fetched for another model, such as a projector, is this one's too.
        self._claim(*(name for record in self._pulled or () for name in record.fetched if name in paths))
        for file in self._files:
            if not file.is_here:
                self._claim(file.unfinished)
                _fetch(file, on_write)
            # Another program may have been quicker.
            if not file.is_here:
                self._claim(file.blob)
                file.unfinished.replace(file.blob)
            file.unfinished.unlink(missing_ok=True)
            if not file.link.exists():
                self._claim(file.link)
                file.link.parent.mkdir(parents=True, exist_ok=True)
                file.link.unlink(missing_ok=True)
                file.link.symlink_to(os.path.relpath(file.blob, file.link.parent))
        if self._pulled:
            self._pulled.complete(self._record, paths)
        # Programs find a repo's files through this. It may be leading them to other quantisations.
        ref = self._folder / "refs/main"
        if self.choice.is_of_main and (self.choice.kind == "mlx" or not ref.exists()):
            ref.parent.mkdir(exist_ok=True)
            ref.write_text(self.choice.commit)

    def _claim(self, *paths: Path | str) -> None:
        if self._pulled:
            self._pulled.claim(self._record, map(str, paths))

    def _describe(self, name: str) -> _File:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        with _explained(self.choice.repo):
            url = hf_hub_url(self.choice.repo, name, revision=self.choice.commit)
            found = get_hf_file_metadata(url)
        if found.size is None:
            raise EngineFailure(f"{self.choice.repo} could not be downloaded: {name} has no size")
        return _File(url, found.size, self._snapshot / name, self._folder / "blobs" / _plain(found.etag))


class _CountingFile(io.FileIO):
    def __init__(self, path: Path, on_write: Callable[[], None]) -> None:
        super().__init__(path, "a")
        self._on_write = on_write

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:
            rest = rest[super().write(rest) :]
        self._on_write()
        return len(data)


def _fetch(file: _File, on_write: Callable[[], None]) -> None:
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers, disable_progress_bars

    disable_progress_bars()
    with _CountingFile(file.unfinished, on_write) as output:
        on_write()
        if (have := output.tell()) < file.size:
            http_get(file.url, output, resume_size=have, headers=build_hf_headers())
    with file.unfinished.open("rb") as written:
        # The name of a small file is git's digest, and that of a large one its SHA-256.
        is_intact = os.fstat(written.fileno()).st_size == file.size and (
            len(file.blob.name) != 64 or hashlib.file_digest(written, "sha256").hexdigest() == file.blob.name
        )
    if not is_intact:
        file.unfinished.unlink()
        raise ValueError(f"{file.link.name} arrived damaged; try again")


def _plain(name: str | None) -> str:
    """It becomes the name of a file."""
    if not _PLAIN_NAME.fullmatch(name or ""):
        raise EngineFailure("The server does not answer as Hugging Face does; check HF_ENDPOINT")
    return str(name)


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The errors of its HTTP library come through as they are, and that differs between versions.
        raise EngineFailure(f"{repo} could not be downloaded: {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        return "it is gated; accept its terms on its page, and set HF_TOKEN to a token of that account"
    error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"Hugging Face answered {status}; check the name, and set HF_TOKEN if it is private"
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def progress_lines(name: str) -> Progress:
    """For a log: a line at the start, and then every few seconds."""
    due = 0.0

    def report(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 2
            print(f"{PROGRESS_LINE}{name}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB", file=sys.stderr)

    return report


def safetensors_download(repo: str) -> Download:
    choice = choose(HubName(repo), prefers_gguf=False)
    if choice.kind != "mlx":
        raise EngineFailure(
            f"{repo} has no safetensors weights; for its GGUF files, run `jan-api pull {repo}`"
        )
    # Under the name as it is written, which is where the engine looks.
    download = Download(choice._replace(repo=repo))
    download.check_disk()
    return download
