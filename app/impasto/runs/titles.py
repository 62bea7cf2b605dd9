"""The title in an exported file's header, which stays there when the file is renamed."""

import re
from collections.abc import Iterable
from pathlib import Path


def title_entries(path: Path, private_names: Iterable[str], description: str) -> dict[str, str]:
    """Title a file by its name, or by `description` if the name holds one of `private_names`.

    ModelSpec requires a title. `ss_output_name` is optional, and programs take it for a second
    name to call the file by, so it is written only where it is the file's name.
    """
    stem = _words(path.stem)
    if any(_words(name) in stem for name in private_names):
        return {"modelspec.title": description}
    # A name that is not valid Unicode cannot go into a header.
    name = path.stem.encode(errors="replace").decode()
    return {"modelspec.title": name, "ss_output_name": name}


def _words(name: str) -> str:
    """Return a name's words between spaces, whatever case and separators it has."""
    return " ".join(["", *(re.findall(r"[^\W_]+", name.casefold()) or [name]), ""])
