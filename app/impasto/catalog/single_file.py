"""All-in-one checkpoints, as model sites hand them out. The header alone says what one is."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from impasto import __version__
from impasto.catalog.families import FamilySpec, family_specs
from impasto.catalog.model_folder import INDEX, RANDOM_WEIGHTS, ModelFolder
from impasto.catalog.standin import write_standin
from impasto_common.errors import Refused
from impasto_common.home import cache_folder

ARCHITECTURE = "full"
_FIRST_LAYER = "model.diffusion_model.input_blocks.0.0.weight"
_TEXT_LAYER = "model.diffusion_model.middle_block.1.transformer_blocks.0.attn2.to_k.weight"
_USE_ANOTHER = "Use a whole SD1.5 or SDXL checkpoint, a diffusers folder or a catalog name."


def open_checkpoint(path: Path) -> ModelFolder:
    """The family's bundled configs and vocabularies, with this file for all of the weights."""
    shapes, metadata = _read_header(path)
    model = _recognise(path, shapes)
    for component, prefix in model.spec.single_file.items():
        if not any(name.startswith(prefix) for name in shapes):
            raise Refused(f"{path} has no {component}.", _USE_ANOTHER)
    # diffusers ignores these marks, and would train on the wrong target.
    predicts_v = "v_pred" in shapes or metadata.get("modelspec.prediction_type") == "v"
    scheduler = {
        "prediction_type": "v_prediction" if predicts_v else "epsilon",
        "rescale_betas_zero_snr": "ztsnr" in shapes,
    }
    return replace(model, checkpoint=path, scheduler=scheduler)


def _read_header(path: Path) -> tuple[dict[str, list[int]], dict[str, str]]:
    try:
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            return {n: file.get_slice(n).get_shape() for n in names}, file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise Refused(
            f"{path} is cut off, or is not a safetensors file ({error}).",
            "Download it again, as .safetensors: a .ckpt file can run code, and is not opened.",
        ) from error


def _recognise(path: Path, shapes: dict[str, list[int]]) -> ModelFolder:
    if any("lora_" in name for name in shapes):
        raise Refused(f"{path} is a LoRA, not a model.", "Name the model that it was made for.")
    if any(name.startswith("edm_") for name in shapes):
        raise Refused(f"{path} was trained with EDM noise, which Impasto lacks.", _USE_ANOTHER)
    if any(name.endswith((".scale_weight", ".weight_scale")) for name in shapes):
        raise Refused(f"{path} holds scaled fp8 weights, which Impasto cannot read.", _USE_ANOTHER)
    if _FIRST_LAYER in shapes and _TEXT_LAYER in shapes:
        found = shapes[_FIRST_LAYER][1], shapes[_TEXT_LAYER][1]
        for model in (_blueprint(spec) for spec in family_specs().values() if spec.single_file):
            config = model.config(model.spec.components.denoiser)
            if found == (config["in_channels"], config["cross_attention_dim"]):
                return model
    raise Refused(
        f"{path} is not an ordinary SD1.5 or SDXL checkpoint, and only those are read from a "
        "single file.",
        _USE_ANOTHER,
    )


def _blueprint(spec: FamilySpec) -> ModelFolder:
    folder = cache_folder() / "blueprints" / f"{spec.name}-{__version__}"
    if not (folder / INDEX).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as aside:
            made = write_standin(spec, ARCHITECTURE, Path(aside) / "model")
            # Another process may have been quicker.
            with contextlib.suppress(OSError):
                made.path.rename(folder)
    model = ModelFolder.open(folder)
    return replace(model, index={k: v for k, v in model.index.items() if k != RANDOM_WEIGHTS})
