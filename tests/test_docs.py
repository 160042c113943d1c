"""The manual's links lead somewhere, and its examples of a config load."""

import re

import pytest

from jan_api.config.schema import Config
from jan_api.config.source import ConfigSource
from tests.support.home import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").rglob("*.md")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_page_is_linked_from_an_index():
    indexes = [REPOSITORY / "README.md", REPOSITORY / "docs/clients/README.md"]
    linked = {
        (it.parent / link).resolve() for it in indexes for link in re.findall(r"\]\(([^)#]+)", prose(it))
    }
    assert {page for page in PAGES if page not in indexes} - linked == set()


# The other pages of that folder show the clients' own files.
CONFIGS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in PAGES
    if page.parent.name != "clients" or page.name == "README.md"
    for number, block in enumerate(re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("example", CONFIGS)
def test_an_example_of_a_config_loads(example, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", example):
        monkeypatch.setenv(name, "redis://127.0.0.1:1" if "REDIS" in name else f"value-of-{name}")
    (tmp_path / "config.toml").write_text(example.replace('"..."', '"a-key-that-the-reader-makes"'))
    assert isinstance(ConfigSource(tmp_path / "config.toml").load(), Config)
