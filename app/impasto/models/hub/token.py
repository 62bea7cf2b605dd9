"""Stores the user's Hugging Face token in a file of its own, which only downloads read.

huggingface_hub's own `login` needs the network, and it and `logout` would replace or delete the
token that the user's other tools rely on.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from impasto_system.children import child_output
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed, rename
from impasto_system.home import data_folder
from impasto_system.store import DamagedStore, Store

FORMAT = 1
TOKENS_PAGE = "https://huggingface.co/settings/tokens"
_TOKEN = re.compile(r"hf_[\w.-]{8,}", re.ASCII)


def token_file() -> Path:
    return data_folder() / "huggingface-token.json"


def stored_token() -> str | None:
    try:
        token = Store(token_file(), FORMAT).read(lambda stored: _TOKEN.fullmatch(stored["token"]))
    except (Refused, OSError):
        return None
    return token[0] if token else None


def token_for_downloads() -> str | None:
    """Return the stored token, or None for the library to try HF_TOKEN and then its own login."""
    return None if os.environ.get("HF_TOKEN") else stored_token()


def store_token(text: str) -> None:
    token, path = text.strip(), token_file()
    if not _TOKEN.fullmatch(token):
        raise Refused(
            "That is not a Hugging Face token: those begin with hf_ and have no spaces.",
            f"Copy one from {TOKENS_PAGE}.",
        )
    # Refuse to overwrite a newer release's file. A damaged file is replaced.
    with contextlib.suppress(OSError, DamagedStore):
        Store(path, FORMAT).read(dict)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # mkstemp makes the file for its owner alone, before anything is in it.
        descriptor, name = tempfile.mkstemp(prefix=".token-", dir=path.parent)
        try:
            with os.fdopen(descriptor, "w", encoding="ascii") as file:
                _drop_inherited_rights(name)
                json.dump({"format": FORMAT, "token": token}, file)
            rename(Path(name), path)
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        raise WriteFailed(path, error) from error


def forget_token() -> None:
    try:
        token_file().unlink(missing_ok=True)
    except OSError as error:
        raise WriteFailed(token_file(), error) from error


def _drop_inherited_rights(name: str) -> None:
    """Keep a file to its owner on Windows, which ignores the mode. A FAT drive refuses this."""
    if sys.platform == "win32":
        owner_rights = "*S-1-3-4:F"
        # Use the full path, or Windows would look in the current folder first.
        icacls = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "icacls.exe")
        child_output([icacls, name, "/inheritance:r", "/grant:r", owner_rights])
