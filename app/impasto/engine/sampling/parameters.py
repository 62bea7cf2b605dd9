"""Describes a picture in the `parameters` text that ComfyUI and Civitai read from a PNG."""

import re

from impasto.engine.families.base import Family
from impasto.engine.sampling.denoising import Request
from impasto.models.public_names import hub_id_of


def parameters_of(
    family: Family, request: Request, adapter: str = "", strength: float = 1, blocks: str = ""
) -> str:
    """Return the text. Pictures get shared, so it names no folder and no model file."""
    is_distilled = family.has_distilled_guidance
    details = {
        # Both readers find the line by this first key.
        "Steps": request.steps,
        "Sampler": "Euler" if family.components.autoencoder else "DDIM",
        "CFG scale": f"{1 if is_distilled else max(1, request.guidance):g}",
        **({"Distilled CFG Scale": f"{request.guidance:g}"} if is_distilled else {}),
        "Seed": request.seed,
        "Size": "{}x{}".format(*request.size),
        "Model": re.sub(r'[,:"{}\s]+', " ", _model_name(family)).strip(),
        # Its commas would be read as the ends of entries.
        **({"LoRA blocks": blocks.replace(",", "")} if blocks else {}),
    }
    # Civitai's pattern for a LoRA's name takes only these characters.
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", adapter)
    tag = f"<lora:{name}:{strength:g}>" if adapter and strength else ""
    lines = (
        " ".join([*request.prompt.split(), tag]).strip(),
        # ComfyUI reads nothing unless this line is there, even if it is empty.
        f"Negative prompt: {' '.join((request.negative or '').split())}",
        ", ".join(f"{key}: {value}" for key, value in details.items()),
    )
    return "\n".join(lines)


def _model_name(family: Family) -> str:
    spec = family.model.spec
    hub_id = hub_id_of(family.settings.model.source, spec)
    return hub_id.rpartition("/")[2] if hub_id else spec.title
