"""Finds the published vocabulary of a family whose bundled one only stands in for it."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from impasto.catalog.header import read_header
from impasto.catalog.layouts import Network
from impasto.catalog.pieces import piece_of
from impasto.catalog.standin import BLUEPRINTS
from impasto_common.files import write_atomically
from impasto_common.home import cache_folder

TOKENIZER = "tokenizer"
_CONFIG = "tokenizer_config.json"
_IN_COMFYUI = Path("comfy", "text_encoders", "qwen25_tokenizer")
# ComfyUI's UMT5 files carry their vocabulary as a tensor of bytes.
_IN_ENCODER = "spiece_model"


def from_comfyui(installations: Iterable[Path]) -> Path | None:
    """Its one Qwen vocabulary serves every Qwen encoder."""
    ours = json.loads((BLUEPRINTS / "vocabularies" / "qwen2" / _CONFIG).read_bytes())
    for folder in (each / _IN_COMFYUI for each in installations):
        with contextlib.suppress(OSError, ValueError, TypeError):
            config = json.loads((folder / _CONFIG).read_bytes())
            # Older versions lack Qwen3's tokens.
            if "</think>" in json.dumps(config.get("added_tokens_decoder")):
                # ComfyUI uses no chat template, and Qwen2.5's would add a system message.
                config["chat_template"] = ours["chat_template"]
                files = {
                    name: (folder / name).read_bytes() for name in ("vocab.json", "merges.txt")
                }
                return _kept(files | {_CONFIG: json.dumps(config).encode()})
    return None


def from_encoders(encoders: Iterable[Network], family: str) -> Path | None:
    for header in (read_header(encoder.files[0]) for encoder in encoders):
        for name in header.tensors:
            if name.endswith(_IN_ENCODER):
                config = (BLUEPRINTS / family / TOKENIZER / _CONFIG).read_bytes()
                model = piece_of(header, name).bits().tobytes()
                return _kept({"spiece.model": model, _CONFIG: config})
    return None


def _kept(files: dict[str, bytes]) -> Path:
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()
    folder = cache_folder() / "vocabularies" / digest[:16]
    for name, content in files.items():
        if not (folder / name).is_file():
            write_atomically(folder / name, content)
    return folder
