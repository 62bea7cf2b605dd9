"""Imports kohya_ss: a JSON file of every field in its GUI, whether or not the run uses it."""

from typing import Any

from impasto.importers import kohya, shared
from impasto.importers.conversion import Conversion
from impasto.importers.kohya_layers import put_layers, put_preset
from impasto.importers.kohya_network import put_adapter, put_regularisers
from impasto.importers.kohya_options import arguments, split_words
from impasto.importers.section import Section

# For each sd-scripts option, the kohya_ss fields that set it.
_FIELDS: dict[str, tuple[str, ...]] = {
    "optimizer_type": ("optimizer",),
    "resolution": ("max_resolution",),
    "network_weights": ("lora_network_weights",),
    "train_data_dir": ("image_folder",),
    "in_json": ("latent_metadata_filename",),
    "enable_bucket": ("create_buckets", "generate_image_buckets"),
    "sdxl": ("sdxl_checkbox",),
    "qwen3": ("anima_qwen3",),
    "clip_l": ("flux1_clip_l",),
    "t5xxl": ("flux1_t5xxl",),
}
# kohya_ss has anima_* versions of these fields, separate from FLUX.1's.
_ANIMA_FIELDS = ("vae", "timestep_sampling", "discrete_flow_shift", "sigmoid_scale")
_BOXES = {
    "sdxl": "sdxl",
    "flux1_checkbox": "flux1-dev",
    "sd3_checkbox": "sd35-medium",
    "anima_checkbox": "anima",
}
_OTHER_BOXES = {"lumina_checkbox": "Lumina", "hunyuan_image_checkbox": "HunyuanImage"}
_MOST_GPUS = 64
_PLAIN_TYPES = ("standard", "flux1", "anima")
_LYCORIS_FIELDS = """
    dora_wd LyCORIS_preset decompose_both use_cp use_tucker use_scalar train_norm rank_dropout_scale
    bypass_mode rescaled
"""


def convert(conversion: Conversion, document: dict[str, Any]) -> None:
    aliases = dict(_FIELDS)
    if document.get("anima_checkbox") is True:
        aliases |= {key: (f"anima_{key}",) for key in _ANIMA_FIELDS}
    args = _with_additional_parameters(Section(conversion, document, aliases=aliases))
    for box, what in _OTHER_BOXES.items():
        if args.flag(box):
            raise conversion.unsupported(what)
    ticked = [box for box in _BOXES if args.flag(box)]
    if "flux1_checkbox" in ticked and args.text("model_type") == "chroma":
        kohya.put_family(args, "chroma1-hd")
    else:
        kohya.put_family(args, _BOXES[ticked[0]] if ticked else "sd15")
    args.mark("carried", "It tells the model's family.", *ticked)
    if args.has("LoRA_type") or args.has("network_dim"):
        _put_rates(args)
        _put_adapter(args)
    else:
        kohya.put_other_method(args)
        _put_rates(args)
    _put_gpus(args)
    _put_length(args)
    kohya.put_the_rest(args, cycles=args.whole("epoch", 1))
    args.idle("epoch", "lr_warmup")


def _with_additional_parameters(fields: Section) -> Section:
    """Add the options that were typed for the command line, which win over the fields."""
    options: dict[str, list[str]] = {}
    values: list[str] = []
    for word in split_words(fields, "additional_parameters"):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            values = options[name] = [value] if value else []
        else:
            values.append(word)
    if options:
        del fields.conversion.given["additional_parameters"]
    table = {name: (v[0] if len(v) == 1 else v) or True for name, v in options.items()}
    return Section(fields.conversion, table, "--", fields)


def _put_rates(args: Section) -> None:
    denoiser, text = args.number("unet_lr"), args.number("text_encoder_lr")
    if text and not denoiser:
        raise args.conversion.unsupported("the text encoder alone")
    if denoiser:
        kohya.put_rates(args, "text_encoder_lr" if text else None)
    else:  # With unet_lr and text_encoder_lr both 0, both parts use learning_rate.
        kohya.put_rates(args, "learning_rate")


def _put_adapter(args: Section) -> None:
    kind = args.text("LoRA_type", "Standard")
    is_plain, is_lycoris = kind.lower() in _PLAIN_TYPES, kind.startswith("LyCORIS/")
    name = "lora" if is_plain else kind.removeprefix("LyCORIS/").removeprefix("Kohya ")
    put_adapter(args, args if is_lycoris else Section(args.conversion, {}), name, "LoRA_type")
    args.idle("unit", "train_on_input", "constrain", "factor")
    if not is_lycoris:
        args.idle(*_LYCORIS_FIELDS.split())
    if name != "LoKr":  # kohya_ss passes it on for no other kind.
        args.idle("use_cp")
    if is_plain:
        args.idle("conv_dim", "conv_alpha")
    # Typed network_args replace all those that kohya_ss would build from its fields.
    if args.get("network_args"):
        network = arguments(args, "network_args")
        preset, stacks = "preset", network.text("train_blocks")
    else:
        network, preset = args, "LyCORIS_preset"
        # kohya_ss passes train_blocks on only in split mode, and then as `single`.
        stacks = "single" if args.flag("split_mode") else "all"
        args.idle("train_blocks")
    put_regularisers(args, network, is_lycoris)
    if is_lycoris:
        put_preset(network, preset)
    else:
        put_layers(network, stacks, has_conv=not is_plain or network is not args)


def _put_gpus(args: Section) -> None:
    """Read the fields that go to accelerate, which starts the processes."""
    count = args.whole("num_processes")
    if args.whole("num_machines") > 1:
        reason = "For several machines, start Impasto with torchrun: see docs/hardware.md."
        args.mark("attention", reason, "num_machines")
    elif args.flag("multi_gpu"):
        named = shared.gpu_numbers(args, "gpu_ids")
        if count > 1:
            named = (named or list(range(_MOST_GPUS)))[:count]
        shared.put_gpus(args, named, "gpu_ids", "num_processes")
    elif count > 1:
        reason = "multi_gpu is off, so the run takes one GPU. device.gpus names several."
        args.mark("attention", reason, "num_processes")


def _put_length(args: Section) -> None:
    if args.whole("max_train_epochs"):
        args.copy("max_train_epochs", "train.epochs", 0)
    elif args.whole("max_train_steps") or args.text("dataset_config"):
        args.put("train.steps", args.whole("max_train_steps") or 1600, "max_train_steps")
    elif (gpus := args.conversion.gpu_count) > 1:
        note = "kohya_ss works out the steps for one GPU, and so trains that long on each."
        args.put("train.epochs", args.whole("epoch", 1) * gpus, "epoch", note=note)
    else:
        args.copy("epoch", "train.epochs", 1)
    if steps := args.number("lr_warmup_steps"):
        kohya.put_warmup(args, "lr_warmup_steps", steps)
    else:
        kohya.put_warmup(args, "lr_warmup", min(args.number("lr_warmup") / 100, 0.999))
