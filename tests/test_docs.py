"""The manual agrees with the product, and with itself."""

import re
from pathlib import Path

import pytest

from docs.reference import pages
from impasto.cli.main import COMMANDS
from impasto.settings.overrides import known_keys
from impasto.settings.schema import Settings

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_reference_is_current():
    for name, text in pages().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "Run docs/reference.py"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", MANUAL[0].read_text("utf-8")))
    assert listed == {page.name for page in MANUAL[1:]}


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_the_commands_and_settings_named_exist(page):
    text = page.read_text("utf-8")
    assert set(re.findall(r"(?:^|`)impasto ([a-z]+)", text, re.MULTILINE)) <= set(COMMANDS)
    named = re.findall(rf"(?:`|--set )((?:{'|'.join(Settings.model_fields)})\.\w+)[` =]", text)
    files = (".py", ".toml", ".json", ".onnx", ".safetensors")
    assert {key for key in named if not key.endswith(files)} <= set(known_keys())


def test_the_source_cites_only_pages_that_exist():
    sources = [
        file for top in ("app", "backends", "installers") for file in (ROOT / top).rglob("*.py")
    ]
    cited = {
        page for file in sources for page in re.findall(r"docs/[\w-]+\.md", file.read_text("utf-8"))
    }
    assert cited
    assert {page for page in cited if not (ROOT / page).exists()} == set()
