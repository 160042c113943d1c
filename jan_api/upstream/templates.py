"""Reads from a chat template what its model takes.

A template comes with a download, or from another server. So it is only searched, in linear time, and
never run.
"""

import re

from jan_api.quirks import EFFORTS, Lesson, efforts_other_than

NO_TOOLS = (Lesson("tools", False), Lesson("ignores_tools", True))
_MAX_CHARACTERS = 256 * 1024
_STRING = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
# A comment, or the code of one tag. Whatever is left open runs to the end, so nothing is searched twice.
_TAG = re.compile(rf"""\{{#.*?(?:#\}}|\Z)|\{{[{{%]((?:{_STRING}|(?![%}}]\}}).)*+)""", re.DOTALL)
_STRINGS = re.compile(_STRING, re.DOTALL)
_TOOLS = re.compile(r"(?<![\w.])tools\b")
_FIRST_CALL = re.compile(r"""tool_calls(?:["']\])?\[0\]""")
_FALLS_BACK = re.compile(r"""else\s*+["']""")


def read_template(template: str | None) -> tuple[Lesson, ...]:
    """Empty for one that is not Jinja, such as the name of an engine's own."""
    tags = _TAG.findall(template) if template and len(template) <= _MAX_CHARACTERS else []
    if not any("messages" in tag for tag in tags):
        return ()
    lessons: list[Lesson] = []
    if not any(_TOOLS.search(_STRINGS.sub("", tag)) for tag in tags):
        lessons += NO_TOOLS
    loops = (tag for tag in tags if tag.lstrip("-+ ").startswith("for "))
    if any(map(_FIRST_CALL.search, tags)) and not any("tool_calls" in tag for tag in loops):
        lessons.append(Lesson("parallel_calls", False))
    if taken := _efforts_of([tag for tag in tags if "effort" in tag]):
        if any("enable_thinking" in tag for tag in tags):
            taken.add("none")
        lessons.append(Lesson("missing_efforts", efforts_other_than(taken)))
    return tuple(lessons)


def _efforts_of(tags: list[str]) -> set[str]:
    """The efforts that these tags name, if they refuse or replace any other."""
    named = [{text[1:-1] for text in _STRINGS.findall(tag)}.intersection(EFFORTS) for tag in tags]
    choices = [tag for tag, efforts in zip(tags, named, strict=True) if len(efforts) > 1]
    refuses = any("raise_exception" in tag for tag in tags)
    return set().union(*named) if choices and (refuses or any(map(_FALLS_BACK.search, choices))) else set()
