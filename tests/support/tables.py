"""Writes the tables of a config."""

import json


def table(name, /, **settings):
    lines = [f"{key} = {_value(value)}\n" for key, value in settings.items()]
    return f"\n[{name}]\n{''.join(lines)}"


def _value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_value(key)} = {_value(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, default=str, ensure_ascii=False)
