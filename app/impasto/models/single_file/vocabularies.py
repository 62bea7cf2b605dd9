"""Gives a model file the vocabulary of its Qwen or UMT5 text encoder."""

import functools
import gzip
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from impasto.models.folder import check_vocabulary
from impasto.models.layouts import Config, Network
from impasto.models.single_file.parts import Slot
from impasto.models.tensors import read_header, stored_tensor
from impasto.settings.overrides import BadSetting
from impasto_resources import FAMILIES, VOCABULARIES
from impasto_system.files import write_atomically
from impasto_system.home import cache_folder

TOKENIZER = "tokenizer"
_CONFIG = "tokenizer_config.json"
_QWEN = VOCABULARIES / "qwen3"
_QWEN_STANDIN = VOCABULARIES / "qwen2"
_QWEN_TOKENS = 151_669
# ComfyUI's UMT5 files carry their vocabulary as a tensor of bytes.
_IN_ENCODER = "spiece_model"
_TEMPLATE = "chat_template.jinja"
# The encoders whose captions may go through the tokenizer's own chat template.
_QWEN3 = ("Qwen3Model", "Qwen3ForCausalLM")
# An encoder's table has spare rows, and rows for special tokens.
_LEAST_SHARE = 0.75


def from_named(folder: Path, encoder: Slot) -> Path:
    """The folder, or a copy with Qwen3's chat template where it has another or none."""
    check_vocabulary(folder)
    rows = _rows(encoder)
    try:
        if not _LEAST_SHARE * rows <= (size := _size(folder)) <= rows:
            raise _unfit(f"{folder} has {size:,} tokens, and the {encoder.title} has {rows:,}.")
        return _for_qwen3(folder) if encoder.class_name in _QWEN3 else folder
    except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise _unfit(f"The tokenizer in {folder} is damaged or incomplete.") from error


def _rows(encoder: Slot) -> int:
    return int(encoder.config.get("text_config", encoder.config)["vocab_size"])


def _size(folder: Path) -> int:
    if (file := folder / "tokenizer.json").is_file():
        return len(json.loads(file.read_bytes())["model"]["vocab"])
    if (file := folder / "spiece.model").is_file():
        import sentencepiece

        return len(sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes()))
    return len(json.loads((folder / "vocab.json").read_bytes()))


def _for_qwen3(folder: Path) -> Path:
    names = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json", _CONFIG, _TEMPLATE)
    files = {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
    # transformers prefers the template that has a file of its own.
    if b"enable_thinking" in files.pop(_TEMPLATE, files[_CONFIG]):
        return folder
    if not any(b'"</think>"' in content for content in files.values()):
        raise _unfit(f"{folder} is an older Qwen's tokenizer, without Qwen3's tokens.")
    return _kept(files | {_CONFIG: _with_our_template(json.loads(files[_CONFIG]))})


def _with_our_template(config: Config) -> bytes:
    """ComfyUI uses no chat template, and Qwen2.5's would add a system message."""
    return json.dumps(config | {"chat_template": _our_config()["chat_template"]}).encode()


def _our_config() -> Config:
    return dict(json.loads((_QWEN_STANDIN / _CONFIG).read_bytes()))


def _unfit(cause: str) -> BadSetting:
    remedy = "Name the tokenizer folder of this model's own text encoder, or leave it out."
    return BadSetting("model.tokenizer", cause, remedy)


def for_qwen(encoder: Slot) -> Path:
    """Returns the one vocabulary of every Qwen encoder, or for a tiny stand-in its single bytes."""
    return _kept(_qwen_files()) if _rows(encoder) >= _QWEN_TOKENS else _QWEN_STANDIN


@functools.cache
def _qwen_files() -> dict[str, bytes]:
    """Only the merges are bundled: the tokens are the 256 bytes, then what each merge makes."""
    merges = gzip.decompress((_QWEN / "merges.txt.gz").read_bytes())
    single_bytes = [*json.loads((_QWEN_STANDIN / "vocab.json").read_bytes())][:256]
    tokens = single_bytes + merges.decode().replace(" ", "").split("\n")[1:-1]
    added = json.loads((_QWEN / "added_tokens_decoder.json").read_bytes())
    return {
        "vocab.json": json.dumps({token: n for n, token in enumerate(tokens)}).encode(),
        "merges.txt": merges,
        _CONFIG: json.dumps(_our_config() | {"added_tokens_decoder": added}).encode(),
    }


def from_encoders(encoders: Iterable[Network], family: str) -> Path | None:
    for header in (read_header(encoder.files[0]) for encoder in encoders):
        for name in header.tensors:
            if name.endswith(_IN_ENCODER):
                config = (FAMILIES / family / "configs" / TOKENIZER / _CONFIG).read_bytes()
                model = stored_tensor(header, name).bits().tobytes()
                return _kept({"spiece.model": model, _CONFIG: config})
    return None


def _kept(files: dict[str, bytes]) -> Path:
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()
    folder = cache_folder() / "vocabularies" / digest[:16]
    for name, content in files.items():
        if not (folder / name).is_file():
            write_atomically(folder / name, content)
    return folder
