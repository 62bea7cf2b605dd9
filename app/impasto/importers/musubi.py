"""Imports musubi-tuner: a TOML of command-line options like sd-scripts', and its dataset config."""

import re
from typing import Any

from impasto.importers import kohya, kohya_noise, kohya_prompts, models, shared
from impasto.importers.conversion import Conversion
from impasto.importers.kohya_layers import keep_by_patterns, put_preset
from impasto.importers.kohya_network import put_network
from impasto.importers.kohya_options import options_of
from impasto.importers.musubi_data import put_data, put_data_set
from impasto.importers.prompts import put_pictures, put_samples
from impasto.importers.section import Section
from impasto.importers.timesteps import put_range, shifted
from impasto.models.names import NOISE_LEVEL
from impasto.models.specs import family_spec
from impasto_system.errors import Refused

# The values of `task` and `model_version`, in lower case, each with its catalog model.
_VERSIONS = {
    "t2v-1.3b": "wan2.1-t2v-1.3b",
    "t2v-14b": "wan2.1-t2v-14b",
    "t2i-14b": "wan2.1-t2v-14b",
    "i2v-14b": "wan2.1-i2v-14b-480p",
    "t2v-a14b": "wan2.2-t2v-a14b",
    "i2v-a14b": "wan2.2-i2v-a14b",
    "original": "qwen-image",
    "edit": "qwen-image-edit",
    "edit-2509": "qwen-image-edit-2509",
    "edit-2511": "qwen-image-edit-2511",
    "klein-4b": "flux2-klein-4b",
    "klein-base-4b": "flux2-klein-4b",
    "klein-9b": "flux2-klein-9b",
    "klein-base-9b": "flux2-klein-9b",
}
_VERSION_FLAGS = {"edit_plus": "qwen-image-edit-2509", "edit": "qwen-image-edit"}
# The family depends on which script was run, and the config does not say. These patterns reveal
# it, in the network's module or else in the name of the model's file.
_SIGNS = {
    "kontext|lora_flux$": "flux1-kontext",
    "z.?image": "z-image",
    "krea.?2": "krea2",
    "ideogram": "ideogram4",
    "qwen.?image": "qwen-image",
    r"(\b|_)wan": "wan2.1-t2v-14b",
}
_OTHER_MODULES = {
    "lora": "HunyuanVideo",
    "lora_hv_1_5": "HunyuanVideo 1.5",
    "lora_framepack": "FramePack",
    "lora_kandinsky": "Kandinsky 5",
    "lora_hidream_o1": "HiDream-O1",
    "lora_flux_2": "FLUX.2 dev",  # Unless model_version says otherwise.
}
_ENCODERS = ("text_encoder", "text_encoder1", "text_encoder2", "t5", "clip")
# The layers that each model's network leaves out unless `include_patterns` names them. Qwen-Image's
# pattern for its modulation layers matches none, so they are adapted.
_EXCLUDED = {
    "z-image": r".*(_modulation|_refiner).*",
    "ideogram4": r".*adaln_modulation.*",
}
# These models' modulation layers are left out unless `exclude_patterns` is given.
_FLUX_MODULATION = r".*(_mod|modulation)\.lin.*"
# The noise level at which Wan 2.2's experts meet, of 1000.
_BOUNDARIES = {"wan2.2-t2v-a14b": 875, "wan2.2-i2v-a14b": 900}
_PROMPT_OPTIONS = {
    "l": "cfg_scale",
    "g": "guidance_scale",
    "f": "frame_count",
    "i": "image_path",
    "ci": "control_image_path",
}


def convert(conversion: Conversion, document: dict[str, Any]) -> None:
    if "datasets" in document:
        put_data_set(Section(conversion, {}), document, conversion.file)
        return
    args = options_of(conversion, document)
    _put_model(args)
    _put_method(args)
    args.copy("learning_rate", "train.learning_rate", 2e-6)
    kohya.put_length(args)
    kohya.put_training(args, cycles=1)
    # No model of ours is trained with another guidance than 1, whatever this says.
    args.idle("guidance_scale")
    kohya_noise.put_flow(args, _usual_sampling(args), usual_shift=1.0)
    if "model.expert" not in conversion.choices:
        _put_range(args)
    put_data(args)
    _put_sampling(args)
    kohya.put_outputs(args, usual_precision="" if conversion.method == "full" else "fp32")


def _put_model(args: Section) -> None:
    conversion = args.conversion
    if args.flag("one_frame"):
        raise conversion.unsupported("one-frame training")
    has_both_experts = bool(args.text("dit_high_noise"))
    source = models.put_model(args, "dit_high_noise" if has_both_experts else "dit")
    if has_both_experts and args.text("dit"):
        args.put("model.low_noise", models.locate(args, "dit"), "dit")
    conversion.like = _told_model(args) or models.identify(source) or _guessed_model(args)
    models.put_variant(args, source, "task", "model_version", *_VERSION_FLAGS)
    models.put_parts(args, "vae", _ENCODERS)
    if boundary := _BOUNDARIES.get(conversion.like):
        _put_experts(args, boundary, has_both_experts)


def _told_model(args: Section) -> str:
    """Return the catalog model that the config asks for by name, if it does."""
    args.idle("task", "model_version", *_VERSION_FLAGS)
    if key := next(filter(args.text, ("task", "model_version")), None):
        if (like := _VERSIONS.get(args.text(key).lower())) is None:
            raise args.conversion.unsupported(f"a model with {key} = {args.text(key)}")
    elif key := next(filter(args.flag, _VERSION_FLAGS), None):
        like = _VERSION_FLAGS[key]
    elif other := _OTHER_MODULES.get(_module(args)):
        raise args.conversion.unsupported(other)
    else:
        return ""
    args.mark("carried", "It tells the model's family.", key)
    return like


def _guessed_model(args: Section) -> str:
    for name in (_module(args), shared.file_stem(args.text("dit"))):
        for pattern, like in _SIGNS.items():
            if re.search(pattern, name, re.IGNORECASE):
                return like
    raise Refused(
        f"{args.conversion.file.name} does not say which kind of model it is for, and its dit "
        "is none that Impasto can recognise here.",
        "Correct the path of dit, and import again.",
    )


def _module(args: Section) -> str:
    return args.text("network_module").rpartition(".")[2]


def _put_experts(args: Section, boundary: int, has_both: bool) -> None:
    """Choose Wan 2.2's expert. musubi-tuner trains one alone by limiting its timesteps."""
    args.idle("timestep_boundary")
    if has_both:
        written = args.number("timestep_boundary", boundary)
        if round(written if written > 1 else written * 1000) != boundary:
            reason = f"The experts meet at the model's own timestep, {boundary}."
            args.differs(reason, "timestep_boundary")
        return
    keys = *kohya_noise.RANGE_KEYS, "preserve_distribution_shape"
    low, high = args.number("min_timestep"), args.number("max_timestep", 1000)
    named = NOISE_LEVEL.search(shared.file_stem(args.text("dit")))
    is_high = named[0].lower() == "high" if named else low > 0
    expert, own = ("high_noise", (boundary, 1000)) if is_high else ("low_noise", (0, boundary))
    args.put("model.expert", expert, *keys[:2])
    args.idle(*keys)
    if (low, high) == own and args.flag(keys[2]):
        args.mark("carried", "", keys[2])
    else:
        args.differs(
            f"The {expert.replace('_', '-')} expert is trained on its own timesteps, {own[0]} to "
            f"{own[1]}, which keep their share of the whole distribution.",
            *filter(args.has, keys),
        )


def _put_range(args: Section) -> None:
    conversion, (low, high) = args.conversion, kohya_noise.levels_of(args)
    args.idle(key := "preserve_distribution_shape")
    is_cut = args.flag(key)
    if args.text("timestep_sampling", _usual_sampling(args)) == "sigma":
        # Here the range counts from the noisy end, before the shift.
        low, high, is_cut = shifted(conversion, 1 - high), shifted(conversion, 1 - low), False
    put_range(args, (low, high), *kohya_noise.RANGE_KEYS, is_cut=is_cut)


def _usual_sampling(args: Section) -> str:
    return "ideogram4_shift" if args.conversion.like == "ideogram4" else "sigma"


def _put_method(args: Section) -> None:
    if not args.text("network_module"):
        args.put("train.method", "full", "network_module")
        return
    network = put_network(args)
    if "lycoris" in args.text("network_module"):
        put_preset(network, "preset")
        return
    like = args.conversion.like
    excluded = [_EXCLUDED[like]] if like in _EXCLUDED else []
    if like.startswith("flux") and not network.text("exclude_patterns"):
        excluded.append(_FLUX_MODULATION)
    # Only Krea 2's network goes beyond the blocks, and none of the models has convolutions there.
    network.keep_layers(lambda layer: layer.kind != "input/output")
    network.idle("conv_dim", "conv_alpha", "verbose")
    keep_by_patterns(network, excluded)


def _put_sampling(args: Section) -> None:
    prompts, like = kohya_prompts.read_prompts(args, _PROMPT_OPTIONS), args.conversion.like
    # The scripts of FLUX read --g, and the others --l.
    guidance = "guidance_scale" if like.startswith("flux") else "cfg_scale"
    spec = family_spec(like)
    for prompt in prompts:
        prompt.idle("guidance_scale", "cfg_scale", "frame_count")
    put_samples(prompts, "sample_steps", guidance, "frame_count" if spec.frame_step else "")
    for prompt in prompts:
        if spec.frame_step:
            put_pictures(prompt, ["image_path"])
        else:
            put_pictures(*prompt.spread("control_image_path"))
    kohya_prompts.put_interval(args, prompts)
