"""The manual's links and lists agree with the pages and the code."""

import re

import pytest

from onnxfold.rewrite import Builder
from onnxfold.toml import read_toml
from tests.commands import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    found = re.findall(r"\]\(([^)#\s:]*)(?:#([^)\s]+))?\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        (path.name, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in MANUAL} <= {path for path, _ in links(ROOT / "README.md")}


def test_the_architecture_has_the_layers_in_their_order():
    layers = read_toml(ROOT / "pyproject.toml")["tool"]["importlinter"]["contracts"][0]["layers"]
    table = prose(ROOT / "docs" / "architecture.md").split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)", table, re.MULTILINE) == layers


def test_the_builders_methods_are_listed():
    section = prose(ROOT / "CONTRIBUTING.md").split("### The builder")[1].split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)))
    methods = {name for name in dir(Builder) if name[0] != "_" and callable(getattr(Builder, name))}
    assert set(listed) == methods - {"start"}  # That one is the driver's.
