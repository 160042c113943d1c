"""Jan's assistants: a system prompt and a preferred model, saved under an id."""

import re
import time
from pathlib import Path

from msgspec import Struct

from jan_api.errors import FieldError
from jan_api.tools.json_file import UnreadableFile, read_json_object

# Jan's app fills this in, and its default assistant ends with it.
_DATE_PLACEHOLDER = re.compile(r"\{\{\s*current_date\s*\}\}", re.IGNORECASE)


class Assistant(Struct, frozen=True):
    instructions: str | None
    model: str | None


def load_assistant(jan_folder: Path | None, assistant_id: str) -> Assistant:
    """Errors go to the client, so they never show a path."""
    if jan_folder is None:
        raise FieldError("assistant_id", "needs Jan's data folder; set server.jan_data_dir in the config")
    folder = _find_folder(jan_folder / "assistants", assistant_id.strip())
    try:
        saved = read_json_object(folder / "assistant.json")
    except UnreadableFile as error:
        raise FieldError("assistant_id", f"names an assistant whose assistant.json {error}") from None
    instructions, model = saved.get("instructions"), saved.get("model")
    return Assistant(
        _fill_in(instructions) if isinstance(instructions, str) and instructions.strip() else None,
        model.strip() if isinstance(model, str) and model.strip() not in ("", "*") else None,
    )


def _fill_in(instructions: str) -> str:
    return _DATE_PLACEHOLDER.sub(time.strftime("%Y-%m-%d"), instructions)


def _find_folder(assistants: Path, assistant_id: str) -> Path:
    # The id is looked up among the folder's entries and never joined to a path, so it cannot lead elsewhere.
    try:
        folders = {entry.name: entry for entry in assistants.iterdir() if entry.is_dir()}
    except OSError:
        folders = {}
    if assistant_id not in folders:
        raise FieldError("assistant_id", "names no assistant; use the name of a folder in Jan's `assistants`")
    return folders[assistant_id]
