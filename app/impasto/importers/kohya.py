"""Imports kohya's sd-scripts: a `config.toml` of command-line options, and its dataset config."""

import re
from typing import Any

from impasto.importers import models, shared
from impasto.importers.conversion import Conversion, ShareOfRun
from impasto.importers.kohya_data import put_data, put_data_set
from impasto.importers.kohya_layers import put_layers, put_preset
from impasto.importers.kohya_network import put_network
from impasto.importers.kohya_noise import put_noise
from impasto.importers.kohya_options import arguments, options_of
from impasto.importers.kohya_prompts import put_sampling
from impasto.importers.section import Section
from impasto.settings.values import as_list

# The family depends on which script was run, and the config does not say. These options reveal
# it: (option, pattern for its value, catalog model).
_SIGNS = (
    ("model_type", "chroma", "chroma1-hd"),
    ("network_module", "_flux", "flux1-dev"),
    ("network_module", "_sd3", "sd35-medium"),
    ("network_module", "_anima", "anima"),
    ("qwen3", ".", "anima"),
    ("clip_g", ".", "sd35-medium"),
    ("ae", ".", "flux1-dev"),
    ("cache_text_encoder_outputs", "True", "sdxl"),
    ("learning_rate_te1", ".", "sdxl"),
)
# Without those, the name of the model's file has to tell.
_NAMES = {
    "xl|pony|illus": "sdxl",
    r"flux.?1": "flux1-dev",
    r"chroma.?(1|unlocked)": "chroma1-hd",
    r"sd.?3": "sd35-medium",
}
# The option that names the VAE, and those that name text encoders.
_PARTS = {
    "flux1-dev": ("ae", ["clip_l", "t5xxl"]),
    "chroma1-hd": ("ae", ["t5xxl"]),
    "sd35-medium": ("vae", ["clip_l", "clip_g", "t5xxl"]),
    "sd35-large": ("vae", ["clip_l", "clip_g", "t5xxl"]),
    "anima": ("vae", ["qwen3"]),
}
_OTHER_WORK = {
    "gemma2": "Lumina",
    "byt5": "HunyuanImage",
    "cond_emb_dim": "ControlNet-LLLite",
    "controlnet_model_name_or_path": "a ControlNet",
    "prompts_file": "concept erasing",
}
# Known options, reported as having no effect unless the code below uses them.
_UNDERSTOOD = """
    model_type vae ae clip_l clip_g t5xxl qwen3 max_train_steps learning_rate text_encoder_lr
    network_train_unet_only use_8bit_adam use_lion_optimizer train_data_dir reg_data_dir in_json
    conditioning_data_dir masked_loss dataset_repeats prior_loss_weight
"""


def convert(conversion: Conversion, document: dict[str, Any]) -> None:
    if "datasets" in document:
        put_data_set(Section(conversion, {}), document, conversion.file)
        return
    args = options_of(conversion, document)
    put_family(args)
    text_key = "learning_rate" if args.get("text_encoder_lr") is None else "text_encoder_lr"
    if module := args.text("network_module"):
        put_rates(args, text_key)
        network = put_network(args)
        if "lycoris" in module:
            put_preset(network, "preset")
        else:
            put_layers(network, network.text("train_blocks"), has_conv=True)
    else:
        put_other_method(args)
        put_rates(args, text_key)
    put_length(args)
    put_the_rest(args, cycles=1)


def put_family(args: Section, told: str = "") -> None:
    """Choose the model and its parts. `told` is the family, where the config names it."""
    conversion = args.conversion
    for key, what in _OTHER_WORK.items():
        if args.text(key):
            raise conversion.unsupported(what)
    if args.flag("v2"):
        raise conversion.unsupported("Stable Diffusion 2")
    if other := re.search("lumina|hunyuan", args.text("network_module")):
        raise conversion.unsupported(other[0].title())
    source = models.put_model(args, "pretrained_model_name_or_path")
    stem = shared.file_stem(source).lower()
    signs = (like for key, pattern, like in _SIGNS if re.search(pattern, args.text(key)))
    by_name = next((like for pattern, like in _NAMES.items() if re.search(pattern, stem)), "sd15")
    like = models.identify(source) or told or next(signs, by_name)
    if like == "sd35-medium" and re.search(r"sd3_medium|diffusion-3-medium", stem):
        raise conversion.unsupported("Stable Diffusion 3.0")
    conversion.like = "sd35-large" if like == "sd35-medium" and "large" in stem else like
    # Each is read only for the one model.
    args.idle("clip_skip", "guidance_scale")
    if like == "sd15" and args.whole("clip_skip") > 1:
        args.copy("clip_skip", "model.clip_skip", 1)
    elif like == "flux1-dev" and "schnell" not in source.lower():
        args.copy("guidance_scale", "train.guidance", 3.5)
    models.put_parts(args, *_PARTS.get(like, ("vae", [])))


def put_other_method(args: Section) -> None:
    """Choose an embedding or a full fine-tune, for a config with no network."""
    if args.text("token_string"):
        args.put("train.method", "embedding", "token_string")
        args.carry("token_string", "data.trigger", "")
        args.carry("num_vectors_per_token", "embedding.tokens", 1)
        args.carry("init_word", "embedding.start", "")
        return
    args.put("train.method", "full", "network_module")


def _put_whole_encoders(args: Section) -> None:
    """Choose the rate at which a full fine-tune trains the text encoders, if it does."""
    conversion, stop = args.conversion, "stop_text_encoder_training"
    keys = ["learning_rate_te", "learning_rate_te1", "learning_rate_te2"]
    args.idle(*keys, "train_text_encoder", stop)
    if not _trains_whole_encoders(args):
        return
    keys = keys[:1] if conversion.like == "sd15" else keys[1:]
    rates = {args.number(key, args.number("learning_rate", 2e-6)) for key in keys}
    note = shared.NO_TOKEN_TABLES + " The text encoders share one rate." * (len(rates) > 1)
    args.put("train.text_learning_rate", max(rates), *keys, "train_text_encoder", note=note)
    if args.number(stop) > 0:
        args.differs("Text encoders are trained to the end of the run.", stop)


def _trains_whole_encoders(args: Section) -> bool:
    conversion = args.conversion
    if conversion.like == "sd15" and not args.text("in_json"):  # DreamBooth does by default.
        return args.number("stop_text_encoder_training") >= 0
    # kohya_ss's DreamBooth tab has no switch: for SDXL it goes by their rates.
    if conversion.tool == "kohya_ss" and not args.has("train_text_encoder"):
        has_rate = any(map(args.number, ("learning_rate_te1", "learning_rate_te2")))
        return conversion.like == "sdxl" and has_rate
    return args.flag("train_text_encoder")


def put_rates(args: Section, text_key: str | None) -> None:
    """Choose the learning rates. `text_key` names the text encoders' rate, or is None if frozen."""
    is_adapter = args.conversion.method not in ("full", "embedding")
    key = "unet_lr" if is_adapter and args.number("unet_lr") else "learning_rate"
    args.copy(key, "train.learning_rate", 2e-6)
    if args.conversion.method == "full":
        _put_whole_encoders(args)
    if not is_adapter:
        return
    if args.flag("network_train_unet_only") or text_key is None:
        args.put("train.text_learning_rate", 0.0, "network_train_unet_only", "text_encoder_lr")
    else:
        rates = [args.parse(text_key, each, float) for each in as_list(args.get(text_key, 2e-6))]
        note = "The text encoders share one rate." if len(set(rates)) > 1 else ""
        args.put("train.text_learning_rate", rates[0], text_key, note=note)


def put_length(args: Section) -> None:
    args.idle("max_train_steps")
    if args.whole("max_train_epochs"):
        args.copy("max_train_epochs", "train.epochs", 0)
    else:
        args.copy("max_train_steps", "train.steps", 1600)
    put_warmup(args, "lr_warmup_steps", args.number("lr_warmup_steps"))


def put_warmup(args: Section, key: str, steps: float) -> None:
    # sd-scripts steps its LR scheduler once per GPU in every step.
    updates = round(steps / args.conversion.gpu_count)
    args.put("train.warmup_steps", ShareOfRun(steps) if 0 < steps < 1 else updates, key)


def put_the_rest(args: Section, cycles: int) -> None:
    """Convert the options that sd-scripts and kohya_ss configs have in common."""
    args.idle(*_UNDERSTOOD.split())
    put_training(args, cycles)
    put_noise(args)
    put_data(args)
    put_sampling(args)
    put_outputs(args)


def put_training(args: Section, cycles: int) -> None:
    args.idle("lr_scheduler", "lr_scheduler_num_cycles", "lr_scheduler_power")
    _put_optimizer(args, cycles)
    args.carry("gradient_accumulation_steps", "train.accumulation", 1)
    args.carry("max_grad_norm", "train.clip_norm", 1.0)
    args.carry("seed", "train.seed", 0)


def put_outputs(args: Section, usual_precision: str = "") -> None:
    args.idle("sample_every_n_steps", "save_every_n_epochs")
    args.carry("output_name", "save.name", "")
    shared.put_saved_dtype(args, "save_precision", usual_precision)
    if args.whole("save_every_n_steps"):
        args.copy("save_every_n_steps", "save.every", 0)
    else:
        args.carry("save_every_n_epochs", "save.every_epochs", 0)
    logger = args.text("log_with", "tensorboard" if args.text("logging_dir") else "")
    if logger in ("tensorboard", "all"):
        args.put("log.tensorboard", True, "log_with", "logging_dir")


def _put_optimizer(args: Section, cycles: int) -> None:
    optimizer = arguments(args, "optimizer_args")
    older = {"use_8bit_adam": "AdamW8bit", "use_lion_optimizer": "Lion"}
    default = next((name for key, name in older.items() if args.flag(key)), "AdamW")
    if args.text("optimizer_type").lower() == "adafactor" and not optimizer.has("relative_step"):
        args.conversion.withdraw_rates("Adafactor's relative_step took its place.")
    shared.put_optimizer(args, "optimizer_type", default, optimizer)
    key = "lr_scheduler_type" if args.text("lr_scheduler_type") else "lr_scheduler"
    name = args.text(key, "constant").lower()
    if name.endswith("cosineannealinglr") and _anneals_once(args):
        name = "cosine"
    elif name == "cosine_with_min_lr" and args.whole("lr_scheduler_num_cycles", cycles) == 1:
        name = "cosine"
        args.carry("lr_scheduler_min_lr_ratio", "train.min_rate_ratio", 0.0)
    elif name != "warmup_stable_decay":
        args.idle("lr_scheduler_min_lr_ratio")
    schedule = shared.put_schedule(args, key, name)
    if schedule == "cosine_restarts":
        args.carry("lr_scheduler_num_cycles", "train.cycles", cycles)
    if schedule == "polynomial":
        args.carry("lr_scheduler_power", "train.power", 1.0)


def _anneals_once(args: Section) -> bool:
    """Tell whether torch's CosineAnnealingLR has fallen just at the end of the run."""
    own = arguments(args, "lr_scheduler_args")
    steps = args.conversion.value("train.steps", 0) * args.conversion.gpu_count
    if not (least := own.number("eta_min")):
        own.idle("eta_min")
    if not steps or own.number("T_max") != steps:
        return False
    own.mark("carried", "It is the run's length.", "T_max")
    if least and (rate := args.conversion.value("train.learning_rate")):
        own.put("train.min_rate_ratio", least / rate, "eta_min")
    return True
