"""Gives a model file the vocabulary of its Qwen, UMT5 or Gemma text encoder."""

import functools
import gzip
import hashlib
import json
from dataclasses import replace
from pathlib import Path

from impasto.models.folder import SMALL_FILES, ModelFolder, check_vocabulary, has_vocabulary
from impasto.models.hub.download import cached_folders
from impasto.models.quantized.files import read_model_header
from impasto.models.single_file.parts import Slot, slot_of
from impasto.models.specs import Config
from impasto.settings.overrides import BadSetting
from impasto_resources import FAMILIES, VOCABULARIES
from impasto_system.files import write_atomically
from impasto_system.home import cache_folder

TOKENIZER = "tokenizer"
_CONFIG = "tokenizer_config.json"
_QWEN = VOCABULARIES / "qwen3"
_QWEN_BYTES = VOCABULARIES / "qwen2"
_QWEN_TOKENS = 151_669
# ComfyUI's UMT5 and Gemma 4 files carry their vocabulary as a tensor of bytes. By the kind of
# tokenizer: that tensor, and the file that it is. transformers cannot read the one of Gemma 3.
_IN_ENCODER = {
    "T5": ("spiece_model", "spiece.model"),
    "Gemma": ("tokenizer_json", "tokenizer.json"),
}
_TEMPLATE = "chat_template.jinja"
# The encoders whose captions may go through the tokenizer's own chat template.
_QWEN3 = ("Qwen3Model", "Qwen3ForCausalLM")
# A tokenizer has at least this share of its encoder's embedding rows: others are spare or special.
_LEAST_SHARE = 0.75


def with_vocabulary(model: ModelFolder, named: str | None) -> ModelFolder:
    """Add the tokenizer: the folder that is named, else one that is bundled or can be found."""
    if model.spec.has_own_vocabulary:
        if named:
            cause = f"{model.spec.title}'s tokenizers are bundled."
            raise BadSetting("model.tokenizer", cause, "Leave it out.")
        return model
    encoder = slot_of(model, "text_encoder")
    if named:
        folder: Path | None = _from_named(Path(named).expanduser().absolute(), encoder)
    elif encoder.class_name.startswith("Qwen"):
        # All Qwen encoders share one vocabulary. A tiny random model reads single bytes instead.
        folder = _cached(_qwen_files()) if _rows(encoder) >= _QWEN_TOKENS else _QWEN_BYTES
    else:
        downloaded = filter(has_vocabulary, cached_folders(model.spec, TOKENIZER))
        folder = next(downloaded, None) or _from_encoder_file(model)
    component = model.spec.components.tokenizer
    if not folder:
        return replace(model, missing=model.missing | {component: "tokenizer"})
    if component != TOKENIZER:
        # diffusers opens an exported fine-tune only if its processor has these configs too.
        folder = _cached(_small_files(folder, FAMILIES / model.spec.name / "configs" / component))
    return replace(model, folders={component: folder})


def _small_files(*folders: Path) -> dict[str, bytes]:
    files = (file for folder in folders for file in sorted(folder.iterdir()))
    return {file.name: file.read_bytes() for file in files if file.suffix in SMALL_FILES}


def _from_named(folder: Path, encoder: Slot) -> Path:
    """Return the folder, or a copy with Qwen3's chat template where it has another or none."""
    check_vocabulary(folder)
    rows = _rows(encoder)
    try:
        if not _LEAST_SHARE * rows <= (size := _token_count(folder)) <= rows:
            raise _unfit(f"{folder} has {size:,} tokens, and the {encoder.title} has {rows:,}.")
        return _for_qwen3(folder) if encoder.class_name in _QWEN3 else folder
    except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise _unfit(f"The tokenizer in {folder} is damaged or incomplete.") from error


def _rows(encoder: Slot) -> int:
    return int(encoder.config.get("text_config", encoder.config)["vocab_size"])


def _token_count(folder: Path) -> int:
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
    # ComfyUI uses no chat template, and Qwen2.5's would add a system message.
    config = json.loads(files[_CONFIG]) | {"chat_template": _our_config()["chat_template"]}
    return _cached(files | {_CONFIG: json.dumps(config).encode()})


def _our_config() -> Config:
    return dict(json.loads((_QWEN_BYTES / _CONFIG).read_bytes()))


def _unfit(cause: str) -> BadSetting:
    advice = "Name the tokenizer folder of this model's own text encoder, or leave it out."
    return BadSetting("model.tokenizer", cause, advice)


@functools.cache
def _qwen_files() -> dict[str, bytes]:
    """Rebuild Qwen's tokenizer from its merges: the 256 bytes, then what each merge makes."""
    merges = gzip.decompress((_QWEN / "merges.txt.gz").read_bytes())
    single_bytes = [*json.loads((_QWEN_BYTES / "vocab.json").read_bytes())][:256]
    tokens = single_bytes + merges.decode().replace(" ", "").split("\n")[1:-1]
    added = json.loads((_QWEN / "added_tokens_decoder.json").read_bytes())
    return {
        "vocab.json": json.dumps({token: n for n, token in enumerate(tokens)}).encode(),
        "merges.txt": merges,
        _CONFIG: json.dumps(_our_config() | {"added_tokens_decoder": added}).encode(),
    }


def _from_encoder_file(model: ModelFolder) -> Path | None:
    tensor, file = _IN_ENCODER[model.class_of(TOKENIZER)[1].partition("Tokenizer")[0]]
    if encoder := model.parts.get("text_encoder"):
        header = read_model_header(encoder.files[0])
        if name := next((name for name in header.tensors if name.endswith(tensor)), None):
            config = (FAMILIES / model.spec.name / "configs" / TOKENIZER / _CONFIG).read_bytes()
            return _cached({file: header.tensor(name).bits().tobytes(), _CONFIG: config})
    return None


def _cached(files: dict[str, bytes]) -> Path:
    """Write a tokenizer's files to the cache, and return their folder."""
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()
    folder = cache_folder() / "vocabularies" / digest[:16]
    for name, content in files.items():
        if not (folder / name).is_file():
            write_atomically(folder / name, content)
    return folder
