"""Shows the manual in the browser. It comes with Impasto, so that needs no network."""

import os
import re
import webbrowser
from pathlib import Path

from impasto_system.bundle import bundle_folder
from impasto_system.errors import ImpastoError
from impasto_system.files import write_atomically
from impasto_system.home import data_folder

_LINK = re.compile(r"!?\[(?P<title>[^]]*)\]\((?P<path>[\w./-]+)(#[^)]*)?\)")
_PAGE = """<!doctype html><meta charset="utf-8"><title>Impasto</title><style>
:root {{ color-scheme: light dark; font: 16px/1.55 system-ui, sans-serif }}
body {{ max-width: 56em; margin: 2em auto; padding: 0 1em }}
img {{ max-width: 100% }}
pre {{ background: #8882; padding: 1em; overflow: auto }}
table {{ border-collapse: collapse }}
td, th {{ border: 1px solid #8885; padding: .3em .6em; text-align: left }}
</style>{}"""


def open_manual() -> None:
    first = write_manual(data_folder() / "manual")
    if not webbrowser.open(first.as_uri()):
        raise ImpastoError("No browser could be opened.", f"The manual is {first}.")


def write_manual(folder: Path) -> Path:
    """Write the manual as web pages, and return the first."""
    packages = Path(__file__).parents[2]
    installed, checkout = packages / "impasto_manual", packages.parent
    source = bundle_folder() or (installed if installed.is_dir() else checkout)
    if not (source / "docs" / "first-lora.md").is_file():
        advice = "It is in the docs folder of Impasto's source."
        raise ImpastoError("This installation of Impasto has no manual.", advice)
    files = [source / "README.md"]
    # The list grows by what its pages link to.
    for file in files:
        content, copy = file.read_bytes(), folder / file.relative_to(source)
        if file.suffix == ".md":
            text = content.decode()
            for link in _LINK.finditer(text):
                if not (target := Path(os.path.normpath(file.parent / link["path"]))).is_file():
                    # It is a folder of the source, or a file that a bundle leaves out.
                    text = text.replace(link[0], link["title"])
                elif target not in files:
                    files.append(target)
            content, copy = _as_html(text).encode(), copy.with_suffix(".html")
        write_atomically(copy, content, durable=False)
    return folder / "README.html"


def _as_html(markdown: str) -> str:
    from markdown_it import MarkdownIt

    def with_anchor(heading: re.Match[str]) -> str:
        # These are GitHub's anchors, which the pages' links use.
        name = re.sub(r"<.*?>|&\w+;|[^\w -]", "", heading[2]).lower().replace(" ", "-")
        return f'<{heading[1]} id="{name}">{heading[2]}</{heading[1]}>'

    html = MarkdownIt().enable("table").render(markdown)
    html = re.sub(r'(href="[\w./-]+)\.md\b', r"\1.html", html)
    return _PAGE.format(re.sub(r"<(h\d)>(.*?)</h\d>", with_anchor, html))
