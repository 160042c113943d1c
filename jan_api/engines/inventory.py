"""Finds every model that the engines can serve: those that are named, pulled, or kept by other programs.

Taking an inventory starts nothing, and nothing here or elsewhere writes to Jan's folder.
"""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import platformdirs
from msgspec.structs import replace

from jan_api.config.schema import Config, LlamaCppEngine, MlxEngine, Model
from jan_api.config.source import Stamp, stamp_of
from jan_api.engines.gguf import known_header
from jan_api.engines.gguf_files import (
    GgufFile,
    is_gguf,
    is_named_as_projector,
    projector_for,
    quantisation_of,
    shards_of,
    stem_of,
)
from jan_api.engines.hub import cache_folder, is_repo, repo_in
from jan_api.engines.jan_models import llama_options_of, read_model_file
from jan_api.engines.llama_options import LlamaOptions
from jan_api.engines.mlx_models import files_of, read_traits, size_of_weights
from jan_api.engines.programs import last_value, llama_program, mlx_program, number_in
from jan_api.engines.protocol import EngineKind, Manifest, ModelSpec, Program, Traits
from jan_api.engines.pulled import PulledModels, read_record

_MAX_DEPTH = 5
# How many answers mlx_lm.server writes at once.
_MLX_SLOTS = 32
log = logging.getLogger("jan_api")


class Inventory:
    """The models on disk under one config, what is wrong with them, and enough to tell when to look again.

    One thread fills it in, in `take_inventory`. After that it is only read, until a new one replaces it.
    """

    def __init__(self, config: Config | None = None) -> None:
        self.config = config or Config()
        self.models: dict[str, ModelSpec] = {}
        # Only of the engines that are configured, or that have a model or a problem.
        self.programs: dict[EngineKind, Program] = {}
        self.faults: list[tuple[EngineKind, str]] = []
        self._stamps: dict[Path, Stamp] = {}

    def manifest(self) -> Manifest:
        return Manifest(self.models, self.programs)

    def models_of(self, kind: EngineKind) -> list[ModelSpec]:
        return [model for model in self.models.values() if model.kind == kind]

    def problems_of(self, kind: EngineKind) -> list[str]:
        problems = [problem for owner, problem in self.faults if owner == kind]
        missing = self.programs[kind].missing
        return [missing, *problems] if missing else problems

    def problems(self) -> list[str]:
        return [problem for kind in self.programs for problem in self.problems_of(kind)]

    def add(self, model: ModelSpec) -> None:
        try:
            msgspec.json.encode(model)
        except UnicodeEncodeError:
            self.faults.append((model.kind, f"{model.location!a} has a name or setting that is not UTF-8"))
            return
        first = self.models.setdefault(model.id, model)
        if first.location != model.location:
            problem = f"{model.location} is left out, as {first.location} is also `{model.id}`; rename one"
            self.faults.append((model.kind, problem))

    def watch(self, path: Path) -> bool:
        """Notes that the result depends on `path`, and says whether it exists."""
        if path not in self._stamps:
            self._stamps[path] = stamp_of(path)
        return self._stamps[path] is not None

    def read(self, path: Path) -> GgufFile:
        """A damaged file has an empty header. Whoever asks for it hears the cause from llama-server."""
        self.watch(path)
        return GgufFile(path, known_header(path, self._stamps[path]))

    def size_of(self, path: Path) -> int:
        """0 for a file that is not there."""
        self.watch(path)
        stamp = self._stamps[path]
        return stamp[1] if stamp else 0

    def is_stale(self) -> bool:
        return any(stamp_of(path) != stamp for path, stamp in self._stamps.items())

    def folders_in(self, parent: Path) -> list[Path]:
        """Empty if it cannot be read."""
        self.watch(parent)
        with contextlib.suppress(OSError, ValueError):
            return [parent / name for name in _visible(os.listdir(parent)) if os.path.isdir(parent / name)]
        return []

    def walk(self, root: Path, kind: EngineKind) -> Iterator[tuple[Path, list[str], list[str]]]:
        """Like os.walk: sorted, without hidden names, and through links, each folder once."""

        def report(error: OSError) -> None:
            self.faults.append((kind, f"{error.filename} cannot be read: {error.strerror}"))

        seen = set[str]()
        self.watch(root)
        for name, folders, files in os.walk(root, onerror=report, followlinks=True):
            folder, real = Path(name), os.path.realpath(name)
            if real in seen or len(folder.parts) - len(root.parts) > _MAX_DEPTH:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = _visible(folders)
            for child in folders:
                self.watch(folder / child)
            yield folder, folders, _visible(files)


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def take_inventory(config: Config) -> Inventory:
    llama, mlx = config.engines.llamacpp or LlamaCppEngine(), config.engines.mlx or MlxEngine()
    inventory = Inventory(config)
    for location in mlx.models:
        _add_mlx_model(inventory, location)
    for path in filter(None, [*llama.models, llama.models_dir]):
        add_gguf_models(inventory, path)
    if jan_folder := find_jan_folder(config.server.jan_data_dir):
        _add_jan_models(inventory, jan_folder)
    _add_pulled_models(inventory)

    in_use = {model.kind for model in inventory.models.values()} | {kind for kind, _ in inventory.faults}
    program, discovered = llama_program(llama, jan_folder), _discover_models(inventory)
    is_wanted = bool(config.engines.llamacpp) or "llama.cpp" in in_use
    if program.missing and (is_wanted or discovered):
        # Whoever installs it, as the message says to, need not restart the gateway.
        for folder in os.get_exec_path():
            inventory.watch(Path(folder, os.path.expanduser(llama.command or "llama-server")))
    # Another program's models are no reason to complain that an engine is missing.
    if is_wanted or (discovered and not program.missing):
        inventory.programs["llama.cpp"] = program
        for model in discovered:
            inventory.add(model)
    if config.engines.mlx or "mlx" in in_use:
        inventory.programs["mlx"] = mlx_program(mlx)
    return inventory


def add_gguf_models(inventory: Inventory, path: Path) -> None:
    if not inventory.watch(path):
        inventory.faults.append(("llama.cpp", f"{path} does not exist; correct the path"))
    elif path.is_dir():
        for file, nearby, is_alone in _find_gguf_models(inventory, path):
            # A model that has a subfolder to itself goes by the folder's name.
            folder = file.path.parent
            named = folder if is_alone and folder != path else folder / stem_of(file.path.name)
            inventory.add(_gguf_model(inventory, os.path.relpath(named, path), file, nearby))
    else:
        # The other models in its folder matter only if there is a projector, which may be theirs.
        names = [it.name for it in path.parent.glob("*") if is_gguf(it.name) and not it.name.startswith(".")]
        beside = sorted(names) if any(map(is_named_as_projector, names)) else []
        nearby = [inventory.read(path.parent / name) for name in beside]
        inventory.add(_gguf_model(inventory, stem_of(path.name), inventory.read(path), nearby))


def _find_gguf_models(inventory: Inventory, root: Path) -> Iterator[tuple[GgufFile, list[GgufFile], bool]]:
    """Each model, the files around it, and whether it is the only model in its folder."""
    folders = {
        folder: [inventory.read(folder / name) for name in files if is_gguf(name)]
        for folder, _, files in inventory.walk(root, "llama.cpp")
    }
    for folder, files in folders.items():
        # Large quantisations often have a subfolder each, below the projector that they share.
        top = folder if any(file.is_projector for file in files) else folder.parent
        nearby = folders.get(top, [])
        if any(file.is_projector for file in nearby):
            below = (folders[it] for it in folders if it.parent == top)
            nearby = nearby + [
                file for inner in below if not any(it.is_projector for it in inner) for file in inner
            ]
        models = [file for file in files if not file.is_projector]
        for model in models:
            yield model, nearby, len(models) == 1


def _gguf_model(
    inventory: Inventory,
    model_id: str,
    file: GgufFile,
    nearby: Sequence[GgufFile] = (),
    options: Mapping[str, str] | None = None,
) -> ModelSpec:
    config, options = inventory.config, dict(options or {})
    engine, settings = config.engines.llamacpp or LlamaCppEngine(), config.models.get(model_id, Model())
    if "--no-mmproj" not in (*engine.args, *settings.args) and (found := projector_for(file, nearby)):
        options["mmproj"] = str(found.path)
    chosen = LlamaOptions(file.header, options, engine.args, settings)
    paths, projection = [file.path.with_name(name) for name in shards_of(file.path.name)], None
    if projector := chosen.value("mmproj"):
        paths.append(Path(projector))
        projection = inventory.read(Path(projector)).header.projection
    size = sum(map(inventory.size_of, paths))
    return chosen.describe(model_id, file.path, size, vision=bool(projection and projection.has_vision))


def _add_pulled_models(inventory: Inventory) -> None:
    pulled = PulledModels(inventory.config.server.data_dir)
    inventory.watch(pulled.folder)
    for path in pulled.paths():
        inventory.watch(path)
        try:
            record = read_record(path)
        except (OSError, ValueError) as error:
            inventory.faults.append(
                ("llama.cpp", f"{path} cannot be read ({error}); delete it, and pull again")
            )
            continue
        if record.id in inventory.models or not all(inventory.watch(Path(name)) for name in record.files):
            continue
        if record.kind == "mlx":
            _add_mlx_model(inventory, record.location, record.id)
        else:
            files = [inventory.read(Path(name)) for name in record.files if is_gguf(name)]
            inventory.add(_gguf_model(inventory, record.id, inventory.read(Path(record.location)), files))


def _discover_models(inventory: Inventory) -> list[ModelSpec]:
    """The GGUF models in Hugging Face's cache and LM Studio's folder that have no id yet, as REPO:QUANT."""
    faults = len(inventory.faults)
    served = {os.path.realpath(model.location) for model in inventory.models.values()}
    copies: dict[tuple[str, str], tuple[GgufFile, list[GgufFile]]] = {}
    for repo, root in _downloaded_repos(inventory):
        for file, nearby, _ in _find_gguf_models(inventory, root):
            is_whole = all(inventory.watch(file.path.with_name(name)) for name in shards_of(file.path.name))
            # Image models, adapters and the like come as GGUF too.
            if is_whole and file.header.has_vocabulary and file.header.context_length:
                copies.setdefault((repo, os.path.relpath(file.path, root)), (file, nearby))
    # A folder that cannot be read is the other program's business.
    del inventory.faults[faults:]
    found: dict[str, ModelSpec] = {}
    # The oldest first, so that a model keeps its id when another of the same quantisation arrives.
    for (repo, name), (file, nearby) in sorted(copies.items(), key=lambda it: _changed_at(it[1][0].path)):
        ids = (f"{repo}:{tag}" for tag in (quantisation_of(name), stem_of(name)) if tag)
        model_id = next((it for it in ids if it not in found and it not in inventory.models), None)
        if model_id and os.path.realpath(file.path) not in served:
            found[model_id] = replace(_gguf_model(inventory, model_id, file, nearby), is_discovered=True)
    return [found[model_id] for model_id in sorted(found)]


def _downloaded_repos(inventory: Inventory) -> Iterator[tuple[str, Path]]:
    """Each repo's name, and a folder with its files. Of a repo's revisions, the latest comes first."""
    for folder in inventory.folders_in(cache_folder()):
        if repo := repo_in(folder):
            for snapshot in sorted(inventory.folders_in(folder / "snapshots"), key=_changed_at, reverse=True):
                yield repo, snapshot
    for owner in inventory.folders_in(_lm_studio_folder()):
        for folder in inventory.folders_in(owner):
            yield f"{owner.name}/{folder.name}", folder


def _changed_at(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.lstat().st_mtime
    return 0


class _LmStudioSettings(msgspec.Struct, rename="camel"):
    downloads_folder: str


def _lm_studio_folder() -> Path:
    usual, older = (Path(os.path.expanduser(name)) for name in ("~/.lmstudio", "~/.cache/lm-studio"))
    home = usual if os.path.isdir(usual) or not os.path.isdir(older) else older
    with contextlib.suppress(OSError, ValueError):
        settings = msgspec.json.decode((home / "settings.json").read_bytes(), type=_LmStudioSettings)
        return home / os.path.expanduser(settings.downloads_folder or "models")
    return home / "models"


class _JanSettings(msgspec.Struct):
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
                settings = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_JanSettings)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, ValueError) as error:
                log.warning("%s cannot be read (%s); set server.jan_data_dir to Jan's folder", path, error)
                continue
            if settings.data_folder:
                return path.parent / os.path.expanduser(settings.data_folder)
    return None


def _add_mlx_model(inventory: Inventory, location: str, model_id: str | None = None) -> None:
    if not is_repo(location):
        folder = Path(os.path.abspath(os.path.expanduser(location)))
        location, model_id = str(folder), model_id or folder.name
        if not inventory.watch(folder / "config.json"):
            problem = f"{folder} has no config.json; name a safetensors folder, or a repo as OWNER/NAME"
            inventory.faults.append(("mlx", problem))
            return
    model_id, files = model_id or location, files_of(location)
    settings = inventory.config.models.get(model_id, Model())
    args = [*(inventory.config.engines.mlx or MlxEngine()).args, *settings.args]
    traits = read_traits(files, settings.context_window) if files else Traits()
    model = ModelSpec(
        id=model_id,
        kind="mlx",
        location=location,
        traits=replace(
            traits,
            slots=number_in(last_value(args, "--decode-concurrency")) or _MLX_SLOTS,
            chat_template=last_value(args, "--chat-template") or traits.chat_template,
        ),
        options={"context-window": str(settings.context_window)} if settings.context_window else {},
        args=settings.args,
        memory=size_of_weights(files) if files else 0,
    )
    inventory.add(model)


def _add_jan_models(inventory: Inventory, jan_folder: Path) -> None:
    """Under the ids that Jan gives them."""
    shelves: dict[EngineKind, str] = {"llama.cpp": "llamacpp/models", "mlx": "mlx/models"}
    for kind, shelf in shelves.items():
        for model_id, path in _model_files(inventory, jan_folder / shelf, kind):
            try:
                settings = read_model_file(path)
                weights = _existing(inventory, jan_folder, settings.model_path)
                if kind == "mlx":
                    _add_mlx_model(inventory, str(weights if weights.is_dir() else weights.parent), model_id)
                    continue
                options = llama_options_of(settings)
                if settings.mmproj_path:
                    options["mmproj"] = str(_existing(inventory, jan_folder, settings.mmproj_path))
                inventory.add(_gguf_model(inventory, model_id, inventory.read(weights), options=options))
            except ValueError as error:
                inventory.faults.append(
                    (kind, f"{path}: {error}; `{model_id}` is left out until it is fixed")
                )


def _model_files(inventory: Inventory, shelf: Path, kind: EngineKind) -> Iterator[tuple[str, Path]]:
    if not inventory.watch(shelf):
        return
    for folder, subfolders, files in inventory.walk(shelf, kind):
        if "model.yml" in files and folder != shelf:
            subfolders.clear()
            inventory.watch(folder / "model.yml")
            yield os.path.relpath(folder, shelf), folder / "model.yml"


def _existing(inventory: Inventory, jan_folder: Path, name: str) -> Path:
    path = jan_folder / os.path.expanduser(name)
    if not name or not inventory.watch(path):
        raise ValueError(f"names the file `{name}`, which does not exist")
    return path
