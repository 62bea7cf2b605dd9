"""The user's Hugging Face token, in a file of its own that nothing but downloads reads."""

import contextlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from impasto_system.children import child_output
from impasto_system.documents import load_json
from impasto_system.errors import Refused, require_known_format
from impasto_system.files import WriteFailed, rename
from impasto_system.home import data_folder

FORMAT = 1
TOKENS_PAGE = "https://huggingface.co/settings/tokens"
_TOKEN = re.compile(r"hf_[\w.-]{8,}", re.ASCII)


def token_file() -> Path:
    return data_folder() / "huggingface-token.json"


def stored_token() -> str | None:
    try:
        stored = load_json(token_file().read_bytes())
        is_sound = stored["format"] == FORMAT and _TOKEN.fullmatch(stored["token"])
        return str(stored["token"]) if is_sound else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def token_for_downloads() -> str | None:
    """None leaves it to the library, which tries HF_TOKEN and then its own login."""
    return None if os.environ.get("HF_TOKEN") else stored_token()


def store_token(text: str) -> None:
    token, path = text.strip(), token_file()
    if not _TOKEN.fullmatch(token):
        raise Refused(
            "That is not a Hugging Face token: those begin with hf_ and have no spaces.",
            f"Copy one from {TOKENS_PAGE}.",
        )
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        require_known_format(load_json(path.read_bytes())["format"], FORMAT, path)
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
    """Windows ignores the mode. A drive that keeps no rights, such as FAT, refuses this."""
    if sys.platform == "win32":
        owner_rights = "*S-1-3-4:F"
        # By its whole path: Windows would look in the current folder first.
        icacls = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "icacls.exe")
        child_output([icacls, name, "/inheritance:r", "/grant:r", owner_rights])
