"""What is read from a chat template."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jan_api.quirks import EFFORTS, Quirks
from jan_api.upstream.templates import read_template

TURNS = "{% for message in messages %}{{ message.content }}{% endfor %}"
REFUSAL = "{{ raise_exception('No such effort') }}{% endif %}"


def quirks_of(template):
    quirks = Quirks()
    for lesson in read_template(template):
        quirks = lesson.apply(quirks)
    return quirks


@pytest.mark.parametrize(
    ("extra", "has_tools"),
    [
        ("{%- if tools -%}{% endif %}", True),
        ("{{ '}} ' ~ tools | tojson }}", True),
        ("", False),
        ("You have no tools. {# tools #}{{ 'tools' }}{{ messages[0].tools }}", False),
    ],
)
def test_a_model_has_tools_if_its_template_reads_them(extra, has_tools):
    assert quirks_of(TURNS + extra).tools == has_tools


@pytest.mark.parametrize(
    ("extra", "taken"),
    [
        ("{% if effort not in ('low', 'xhigh') %}" + REFUSAL, ["low", "xhigh"]),
        ("{{ enable_thinking }}{% if effort not in ['low', 'max'] %}" + REFUSAL, ["none", "low", "max"]),
        ("{% set effort = effort if effort in ['low', 'high'] else 'max' %}", ["low", "high", "max"]),
        ("{% set effort = effort if effort is defined else 'medium' %}{{ effort }}", EFFORTS),
        ("{% if effort in ['minimal', 'low'] %}Be brief.{% endif %}", EFFORTS),
    ],
)
def test_efforts_are_limited_only_where_the_template_takes_no_others(extra, taken):
    assert [it for it in EFFORTS if it not in quirks_of(TURNS + extra).missing_efforts] == list(taken)


@pytest.mark.parametrize("template", [None, "", "chatml", TURNS + " " * 300_000])
def test_nothing_is_concluded_from_what_is_no_template(template):
    assert read_template(template) == ()


@given(
    st.lists(st.sampled_from(["{{", "}}", "{%", "%}", "{#", "'", '"', "\\", "effort", "messages", "else "]))
)
def test_a_broken_template_takes_no_effort_away(pieces):
    assert not quirks_of("".join(pieces)).missing_efforts
