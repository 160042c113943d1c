"""Turns parsed TOML into typed tables, fills in `${NAME}`, and reports every problem by its key.

One such problem is a secret that is not one: another program's way to name a variable, or a placeholder.
Text is judged as it was written, before `${NAME}` is filled in, so a variable may hold anything.
"""

import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import inspect

T = TypeVar("T")
_TOML_NAMES = {
    "`str`": "a string in quotes",
    "`int`": "a whole number",
    "`float`": "a number",
    "`bool`": "true or false",
    "`array`": "a list in [brackets]",
    "`object`": "a table",
    "`str | object`": "a string in quotes, or a table",
}

# A key is certainly a secret. A value, such as a header, a variable or a URL, may hold one.
SecretKind = Literal["key", "value"]
_SECRETS: dict[SecretKind, re.Pattern[str]] = {
    "key": re.compile(r"(server|providers\..+)\.api_keys?"),
    "value": re.compile(r"(server|providers\..+|tools\.servers\..+)\.(\w*url|headers\..+|env\..+)"),
}

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")

# Names as people write them. A random key that starts with a dollar sign mixes cases and digits.
_NAME = r"(?:[A-Z_][A-Z0-9_]*|(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,}+|_)++\d*|[a-z][a-z0-9]*(?:_[a-z0-9]+)+)"
_IN_ANY_VALUE = (
    rf"\${_NAME}",
    rf"%{_NAME}%",
    rf"\{{{_NAME}\}}",
    r"\$\{.*|\$\(.+\)|`.+`",
    r"\{\{[^\"].*\}\}",
    r"(?i:(?:os\.environ|os\.getenv|process\.env)\W.+|\$env:\w+|\{env[:.].+\}|(?:get)?env[(\[].+[)\]])",
    r"(?i:env)[:./]+[A-Z_][A-Z0-9_]*",
)
# An MCP server may have a use for these, as in `env:prod`, or when `op run` starts it.
_IN_A_KEY = (
    r"\$[A-Za-z_]+\d*[A-Za-z_]*\d*",
    r"(?i:env[:./]+\w+|\{?(?:file|op|vault|secrets?|keyring|keychain):\S*/.*|\{file:.+\})",
)
_REFERENCE = {
    "value": re.compile("|".join(_IN_ANY_VALUE)),
    "key": re.compile("|".join((*_IN_ANY_VALUE, *_IN_A_KEY))),
}
_WITHIN_TEXT = re.compile(r"\$\{(?:\{|env[:.]|\w+:?[-=?+])[^}]*\}")
# Where a longer value holds its secret: after `Bearer`, or as a URL's user, password or parameter.
_HOLDERS = re.compile(r"^\w+ +(.+)|://([^:@/]*)(?::([^@]*))?@|[?&][\w-]+=([^&]*)")
_PLACEHOLDER = re.compile(
    r".*(?:\.\.\.|…)|<.+>|(?:sk-)?(?:[xX]{3,}|\*+)|(?:[A-Z]+_)+(?:KEY|TOKEN|SECRET|PASSWORD)"
    r"|(?i:(?:sk-)?your[-_][a-z_-]+|(?:change|replace)[-_]?me)"
)


def join_key(parent: str, name: str) -> str:
    name = name if re.fullmatch(r"[\w-]+", name) else msgspec.json.encode(name).decode()
    return f"{parent}.{name}" if parent else name


def suggest(name: str, known: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean `{nearest[0]}`?" if nearest else f"use one of: {', '.join(known)}"


class TableReader:
    """Reads one version of one file, and gathers its problems instead of stopping at the first.

    Paths are taken from `folder`. Variables and secrets are checked only under the keys in `needs`.
    """

    def __init__(self, folder: Path, needs: Sequence[str] = ("",)) -> None:
        self.problems: list[str] = []
        self._folder = folder
        self._needs = tuple(needs)

    def read(self, value: object, table: type[T], key: str = "") -> T:
        """The result is only meaningful if `problems` stays empty."""
        result: T = self._read(value, inspect.type_info(table), table, key)
        return result

    def _read(self, value: object, info: inspect.Type, annotation: Any, key: str) -> Any:
        shape = info.types[0] if isinstance(info, inspect.UnionType) else info
        if isinstance(value, dict) and isinstance(shape, inspect.StructType):
            return self._read_table(value, shape, key)
        if isinstance(value, dict) and isinstance(shape, inspect.DictType):
            item_type = annotation.__args__[1]
            return {
                name: self._read(item, shape.value_type, item_type, join_key(key, name))
                for name, item in value.items()
            }
        known = len(self.problems)
        value = self._expand(value, key)
        if len(self.problems) > known:
            return None
        if isinstance(shape, inspect.LiteralType) and isinstance(value, str):
            if value.lower() not in shape.values:
                choices = [str(choice) for choice in shape.values]
                self.problems.append(f"{key}: `{value}` is not a choice here; {suggest(value, choices)}")
            return value.lower()
        try:
            # Not strict, so that a number can come from a variable.
            return msgspec.convert(value, annotation, strict=False, dec_hook=self._read_path)
        except msgspec.ValidationError as error:
            self.problems.append(f"{key}: {_in_toml_words(str(error))}")
            return None

    def _read_table(self, value: dict[str, object], shape: inspect.StructType, key: str) -> Any:
        known = len(self.problems)
        fields = {field.name: field for field in shape.fields}
        annotations = {field.name: field.type for field in msgspec.structs.fields(shape.cls)}
        values = {}
        for name, item in value.items():
            if name in fields:
                values[name] = self._read(item, fields[name].type, annotations[name], join_key(key, name))
            elif name[:1].isdigit():
                self.problems.append(f'{key}.{name}: put a name that holds a dot in quotes, as in [a."b.1"]')
            else:
                self.problems.append(f"{join_key(key, name)}: unknown key; {suggest(name, list(fields))}")
        for name, field in fields.items():
            if field.required and name not in value:
                self.problems.append(f"{join_key(key, name)}: missing; add it")
        return shape.cls(**values) if len(self.problems) == known else None

    def _read_path(self, _: type, value: object) -> Path:
        if not isinstance(value, str) or not value:
            raise TypeError("Expected a path in quotes")
        return self._folder / os.path.expanduser(value)

    def _expand(self, value: object, key: str) -> object:
        if isinstance(value, list):
            return [self._expand(item, key) for item in value]
        if not isinstance(value, str):
            return value
        is_needed = key.startswith(self._needs)
        if is_needed and (problem := _secret_problem(value, key)):
            self.problems.append(f"{key}: {problem}")

        def lookup(match: re.Match[str]) -> str:
            found = os.environ.get(match[1])
            if not found and is_needed:
                self.problems.append(f"{key}: the variable {match[1]} is unset or empty; export it")
            return found or match[0]

        return VARIABLE.sub(lookup, value)


def _in_toml_words(message: str) -> str:
    """msgspec's "Expected `int`, got `str`" as "expected a whole number"."""
    expected = message.replace(" | null", "").split(", got")[0].split(" - at")[0]
    expected = re.sub(r"`[\w |]+`", lambda name: _TOML_NAMES.get(name[0], name[0]), expected)
    each = " for each item" if " - at `$[" in message else ""
    return f"{expected[0].lower()}{expected[1:]}{each}"


def _secret_problem(text: str, key: str) -> str | None:
    kind = next((kind for kind, keys in _SECRETS.items() if keys.fullmatch(key)), None)
    if kind and (problem := reference_problem(text, kind)):
        return problem
    # Any other placeholder is refused by the server that it is sent to. This one would let people in.
    if key == "server.api_key" and is_placeholder(text):
        return "is a placeholder that anyone could guess; use ${NAME}, or a key from `openssl rand -hex 24`"
    return None


def reference_problem(text: str, kind: SecretKind, understood: re.Pattern[str] = VARIABLE) -> str | None:
    """Completes a sentence about the setting. It quotes nothing of `text` but a variable that exists."""
    text = understood.sub("filled-in", text.strip())
    parts = [text, *(part for match in _HOLDERS.finditer(text) for part in match.groups() if part)]
    # Quotes are left over from a shell command or an .env file.
    found = [part for part in parts if _is_reference(part.strip("\"'"), kind)] or _WITHIN_TEXT.findall(text)
    if not found:
        return None
    name = next((word for word in re.findall(r"\w+", found[0]) if word in os.environ), "NAME")
    return (
        f"looks like a reference, but would be used as it stands; write ${{{name}}} to read a variable, "
        "which may also hold a secret that really looks like this"
    )


def is_placeholder(key: str) -> bool:
    """Whether it is what a manual shows in place of a key."""
    return bool(_PLACEHOLDER.fullmatch(key.strip()))


def _is_reference(text: str, kind: SecretKind) -> bool:
    if text.startswith("$") and text[1:] in os.environ:
        return True
    # Some programs take a variable's bare name for a key.
    if kind == "key" and "_" in text and text in os.environ:
        return True
    return bool(_REFERENCE[kind].fullmatch(text))
