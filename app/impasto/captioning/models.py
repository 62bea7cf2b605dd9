"""The built-in captioning and mask models, and the errors for wrong or damaged model files."""

import functools
import json
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from impasto_resources import RESOURCES
from impasto_system.errors import Refused

Kind = Literal["prose", "tags", "mask", "faces"]
Colour = tuple[float, float, float]

TAG_LIST = "selected_tags.csv"
PROSE_GRAPHS = ("vision_encoder.onnx", "embed_tokens.onnx", "decoder_model_merged.onnx")
NOUNS: dict[Kind, str] = {
    "prose": "a SmolVLM, Qwen-VL or LLaVA model",
    "tags": "a WD tagger",
    "mask": "a background-removal model",
    "faces": "a YuNet face detector",
}


class Size(BaseModel, frozen=True):
    """A vision-language model's weights in millions: in the text blocks, and outside them."""

    blocks: int
    block_weights: float
    other_weights: float


class KnownEncoder(BaseModel, frozen=True):
    title: str
    size: Size
    has_tied_head: bool = False


class KnownModel(BaseModel, frozen=True):
    kind: Kind
    title: str
    hub_id: str
    file: str | None = None
    download_mib: int
    # Only a model that transformers runs has one.
    size: Size | None = None


class MaskInput(BaseModel, frozen=True):
    # Only for a graph that does not fix its own size.
    side: int = 1024
    pad: bool = False
    divide_by_brightest: bool = False
    mean: Colour = (0.485, 0.456, 0.406)
    deviation: Colour = (0.229, 0.224, 0.225)


class _Table(BaseModel):
    models: dict[str, KnownModel]
    encoders: dict[str, KnownEncoder]
    mask_inputs: dict[str, MaskInput]


class WrongModel(Refused):
    def __init__(self, path: Path | str, kind: Kind, why: str) -> None:
        super().__init__(
            f"{path} is not {NOUNS[kind]}: {why}.",
            f"Choose one that is, or one of {', '.join(known_models(kind))}.",
        )


class DamagedModel(Refused):
    def __init__(self, path: Path) -> None:
        super().__init__(f"The model file {path} is cut off or damaged.", "Download it again.")
        self.path = path


@functools.cache
def _table() -> _Table:
    text = (RESOURCES / "captioning" / "models.toml").read_text("utf-8")
    return _Table.model_validate(tomllib.loads(text))


def known_models(kind: Kind) -> dict[str, KnownModel]:
    """Return the models of a kind by name. The first runs on any machine."""
    return {name: model for name, model in _table().models.items() if model.kind == kind}


def known_encoders() -> dict[str, KnownEncoder]:
    """Return the text encoders that can write captions, by their family's name."""
    return _table().encoders


def mask_input_for(file: Path) -> MaskInput:
    inputs, name = _table().mask_inputs, file.name.lower()
    return next((inputs[start] for start in inputs if name.startswith(start)), MaskInput())


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DamagedModel(path) from error
    return config if isinstance(config, dict) else {}


def read_prose_config(folder: Path) -> dict[str, Any]:
    """Read the config of a SmolVLM, which is all that onnxruntime runs."""
    config = read_config(folder)
    if (found := config.get("model_type")) not in ("idefics3", "smolvlm"):
        raise WrongModel(folder, "prose", f"its config.json says {found}")
    # The published configs omit values that equal SigLIP's defaults.
    usual = {"num_hidden_layers": 12, "layer_norm_eps": 1e-6}
    return dict(config, vision_config=usual | config.get("vision_config", {}))
