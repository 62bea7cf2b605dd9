"""Gives one component of an all-in-one checkpoint its diffusers names."""

from typing import Any

from diffusers.loaders import single_file_utils as converters
from safetensors import safe_open

from impasto.catalog.model_folder import ModelFolder
from impasto.engine.tensors import Tensors
from impasto_common.errors import Refused


def component_weights(model: ModelFolder, component: str, empty: Any) -> Tensors:
    """They are views of the mapped file, which is read only as each is copied."""
    assert model.checkpoint
    prefix = model.spec.single_file[component]
    with safe_open(model.checkpoint, "pt") as file:
        names = file.keys()
        stored = {name: file.get_tensor(name) for name in names if name.startswith(prefix)}
    if component == model.spec.components.denoiser:
        renamed = converters.convert_ldm_unet_checkpoint(stored, empty.config)
    elif component == model.spec.components.autoencoder:
        renamed = converters.convert_ldm_vae_checkpoint(stored, empty.config)
    elif prefix.endswith(".model."):
        renamed = converters.convert_open_clip_checkpoint(empty, stored, prefix)
    else:
        renamed = converters.convert_ldm_clip_checkpoint(stored)
    # Files and versions of transformers differ in whether CLIP's names have this prefix.
    renamed = {name.removeprefix("text_model."): tensor for name, tensor in renamed.items()}
    weights = {}
    for name, wanted in empty.named_parameters():
        tensor = renamed.get(name.removeprefix("text_model."))
        # A convolution of one pixel and a linear layer are the same weights.
        if tensor is None or tensor.squeeze().shape != wanted.squeeze().shape:
            raise Refused(
                f"{model.checkpoint} lacks {component}.{name} as {model.spec.title} has it.",
                "It is a pruned or altered model. Use another checkpoint.",
            )
        weights[name] = tensor.reshape(wanted.shape)
    return weights
