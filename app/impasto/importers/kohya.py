"""kohya's sd-scripts: a `config.toml` of command-line options, and the data set that it names."""

import re
import shlex
from typing import Any

from impasto.importers import shared
from impasto.importers.conversion import Conversion, Epochs, ShareOfRun
from impasto.importers.kohya_data import put_data, put_data_set, put_sampling
from impasto.importers.kohya_layers import put_layers, put_preset
from impasto.importers.section import Section
from impasto.settings.values import listed
from impasto_system.errors import Refused

MODEL = "pretrained_model_name_or_path"
_ALGORITHMS = {"lora": "lora", "locon": "lora", "loha": "loha", "lokr": "lokr"}
# The family follows from the script that was run, which the file does not name. These give it
# away: the option's name, and a pattern for its value.
_SIGNS = (
    ("model_type", "chroma", "chroma1-hd"),
    ("network_module", "_flux", "flux1-dev"),
    ("network_module", "_sd3", "sd35-medium"),
    ("network_module", "_anima", "anima"),
    ("qwen3", ".", "anima"),
    ("clip_g", ".", "sd35-medium"),
    ("ae", ".", "flux1-dev"),
)
# The options that name the VAE, and those that name text encoders.
_PARTS = {
    "flux1-dev": (["ae"], ["clip_l", "t5xxl"]),
    "chroma1-hd": (["ae"], ["t5xxl"]),
    "sd35-medium": (["vae"], ["clip_l", "clip_g", "t5xxl"]),
    "sd35-large": (["vae"], ["clip_l", "clip_g", "t5xxl"]),
    "anima": (["vae"], ["qwen3"]),
}
_OTHER_WORK = {
    "gemma2": "Lumina",
    "byt5": "HunyuanImage",
    "cond_emb_dim": "ControlNet-LLLite",
    "controlnet_model_name_or_path": "a ControlNet",
    "prompts_file": "concept erasing",
}
_FLOW_KEYS = """
    timestep_sampling discrete_flow_shift training_shift sigmoid_scale weighting_scheme
    logit_mean logit_std mode_scale model_prediction_type guidance_scale
""".split()  # noqa: SIM905


def convert(conversion: Conversion, document: dict[str, Any]) -> None:
    if "datasets" in document:
        put_data_set(Section(conversion, {}), document, conversion.file)
        return
    # Headings mean nothing to sd-scripts.
    options: dict[str, Any] = {}
    for key, value in document.items():
        options |= value if isinstance(value, dict) else {key: value}
    args = Section(conversion, options)
    put_family(args)
    if args.text("network_module"):
        network = arguments(args, "network_args")
        module = args.text("network_module").rpartition(".")[2]
        is_lycoris = "lycoris" in args.text("network_module")
        kind = network.text("algo", "lora") if is_lycoris else module.partition("_")[0]
        put_adapter(args, network, kind, "network_module")
        network.mark("carried", "", *["algo"] * network.has("algo"))
        if is_lycoris:
            put_preset(network, "preset")
        else:
            put_layers(network, network.text("train_blocks"))
    else:
        put_other_method(args)
    put_rates(args, args.flag("network_train_unet_only"))
    if args.whole("max_train_epochs"):
        args.carry("max_train_epochs", "train.epochs", 0)
        args.idle("max_train_steps")
    else:
        args.carry("max_train_steps", "train.steps", 1600)
    put_warmup(args, "lr_warmup_steps", args.number("lr_warmup_steps"))
    put_the_rest(args)


def put_family(args: Section, told: str = "") -> None:
    conversion = args.conversion
    for key, what in _OTHER_WORK.items():
        if args.text(key):
            raise shared.cannot_train(conversion, what)
    if args.flag("v2"):
        raise shared.cannot_train(conversion, "Stable Diffusion 2")
    if other := re.search("lumina|hunyuan", args.text("network_module")):
        raise shared.cannot_train(conversion, other[0].title())
    source = shared.put_model(args, MODEL)
    signs = (like for key, pattern, like in _SIGNS if re.search(pattern, args.text(key)))
    conversion.like = conversion.identify(source) or told or next(signs, "")
    stem = shared.file_stem(source).lower()
    if conversion.like == "sd35-medium" and re.search(r"sd3_medium|diffusion-3-medium", stem):
        raise shared.cannot_train(conversion, "Stable Diffusion 3.0")
    if conversion.like == "sd35-medium" and "large" in stem:
        conversion.like = "sd35-large"
    conversion.like = conversion.like or ("sdxl" if re.search("xl|pony|illus", stem) else "sd15")
    if conversion.like != "sd15":
        args.idle("clip_skip")
    args.idle("model_type", "vae", "ae", "clip_l", "clip_g", "t5xxl", "qwen3")
    shared.put_parts(args, *_PARTS.get(conversion.like, (["vae"], [])))


def put_adapter(args: Section, network: Section, kind: str, key: str) -> None:
    if (method := _ALGORITHMS.get(kind.lower())) is None:
        raise shared.cannot_train(args.conversion, f"an adapter of the kind {kind}")
    if args.flag("network_train_text_encoder_only"):
        raise shared.cannot_train(args.conversion, "the text encoder alone")
    if method == "lora" and network.flag("dora_wd"):
        method = "dora"
        network.put("train.method", method, "dora_wd")
    args.put("train.method", method, key)
    if args.flag("dim_from_weights") and args.text("network_weights"):
        args.mark("carried", "Rank and alpha come from adapter.start.", "dim_from_weights")
        args.idle("network_dim", "network_alpha")
    else:
        args.carry("network_dim", "adapter.rank", 4)
        # Zero stands for the rank.
        alpha = args.number("network_alpha", 1) or args.whole("network_dim", 4)
        args.put("adapter.alpha", alpha, "network_alpha")
    network.idle("factor")
    if method == "lokr" and network.whole("factor", -1) > 0:
        network.carry("factor", "adapter.factor", -1)
    shared.put_start(args, "network_weights")


def put_other_method(args: Section) -> None:
    if not args.text("token_string"):
        args.put("train.method", "full", "network_module")
        args.idle(
            "learning_rate_te", "learning_rate_te1", "learning_rate_te2", "train_text_encoder"
        )
        # Of its scripts for whole models, only DreamBooth for SD1.5 trains them unasked.
        is_dreambooth = args.conversion.like == "sd15" and not args.text("in_json")
        if args.flag("train_text_encoder") or is_dreambooth:
            args.differs("A full fine-tune does not train the text encoders.")
        return
    args.put("train.method", "embedding", "token_string")
    args.carry("token_string", "data.trigger", "")
    args.carry("num_vectors_per_token", "embedding.tokens", 1)
    args.carry("init_word", "embedding.start", "")


def put_rates(args: Section, leaves_text: bool) -> None:
    is_adapter = args.conversion.value("train.method") not in ("full", "embedding")
    key = "unet_lr" if is_adapter and args.number("unet_lr") else "learning_rate"
    args.carry(key, "train.learning_rate", 2e-6)
    args.idle("learning_rate", "text_encoder_lr", "network_train_unet_only")
    if not is_adapter:
        return
    if leaves_text:
        args.put("train.text_learning_rate", 0.0, "network_train_unet_only", "text_encoder_lr")
        return
    key = "learning_rate" if args.get("text_encoder_lr") is None else "text_encoder_lr"
    written = args.get(key, 2e-6)
    rates = [args.as_kind(key, each, "a number") for each in listed(written)]
    note = "The text encoders share one rate." * (len(set(rates)) > 1)
    args.put("train.text_learning_rate", rates[0], key, note=note)


def put_warmup(args: Section, key: str, steps: float) -> None:
    # Its schedule moves on once for each GPU in every step.
    updates = round(steps / args.conversion.gpu_count)
    args.put("train.warmup_steps", ShareOfRun(steps) if 0 < steps < 1 else updates, key)


def put_the_rest(args: Section, cycles: int = 1) -> None:
    """All that kohya_ss hands on as it is."""
    optimizer = arguments(args, "optimizer_args")
    is_8bit, is_lion = args.flag("use_8bit_adam"), args.flag("use_lion_optimizer")
    default = "AdamW8bit" if is_8bit else "Lion" if is_lion else "AdamW"
    if args.text("optimizer_type").lower() == "adafactor" and not optimizer.has("relative_step"):
        shared.forget_rates(args.conversion, "Adafactor's relative_step took its place.")
    shared.put_optimizer(args, "optimizer_type", default, optimizer)
    args.idle("use_8bit_adam", "use_lion_optimizer")
    _put_schedule(args, cycles)
    args.carry("gradient_accumulation_steps", "train.accumulation", 1)
    args.carry("max_grad_norm", "train.clip_norm", 1.0)
    args.carry("seed", "train.seed", 0)
    _put_noise(args)
    put_data(args)
    put_sampling(args)
    _put_outputs(args)


def arguments(args: Section, key: str) -> Section:
    """A list of name=value texts, or one text of them all."""
    written = args.get(key, [])
    words = written if isinstance(written, list) else split_words(args, key)
    if words:
        del args.conversion.given[args.name(key)]
    pairs = (str(word).partition("=") for word in words)
    return Section(args.conversion, {name.strip(): value for name, _, value in pairs}, f"{key}.")


def split_words(args: Section, key: str) -> list[str]:
    try:
        return shlex.split(" ".join(args.text(key).replace("\\", "/").split()))
    except ValueError as error:
        cause = f"{args.name(key)} in {args.conversion.file.name} has a quote that never closes."
        raise Refused(cause, "Correct it there, and import again.") from error


def _put_schedule(args: Section, cycles: int) -> None:
    key = "lr_scheduler_type" if args.text("lr_scheduler_type") else "lr_scheduler"
    schedule = shared.put_schedule(args, key, args.text(key, "constant").lower())
    args.idle("lr_scheduler", "lr_scheduler_num_cycles", "lr_scheduler_power")
    if schedule == "cosine_restarts":
        args.carry("lr_scheduler_num_cycles", "train.cycles", cycles)
    if schedule == "polynomial":
        args.carry("lr_scheduler_power", "train.power", 1.0)


def _put_noise(args: Section) -> None:
    args.carry("noise_offset", "noise.offset", 0.0)
    args.carry("min_snr_gamma", "noise.min_snr_gamma", 0.0)
    args.carry("zero_terminal_snr", "model.zero_terminal_snr", False)
    if args.flag("v_parameterization"):
        args.put("model.prediction", "v", "v_parameterization")
    if args.conversion.like in ("sd15", "sdxl"):
        args.idle(*_FLOW_KEYS)
    else:
        _put_flow(args)
        args.idle(*_FLOW_KEYS[:-2])


def _put_flow(args: Section) -> None:
    like = args.conversion.like
    is_sd3, is_anima = like.startswith("sd3"), like == "anima"
    key = "timestep_sampling"
    sampling = "sigma" if is_sd3 else args.text(key, "sigmoid" if is_anima else "sigma")
    scheme = args.text("weighting_scheme", "uniform")
    if scheme in ("sigma_sqrt", "cosmap"):
        args.mark("left_out", "Impasto weights all noise levels alike.", "weighting_scheme")
    if sampling == "sigma":
        drawn = scheme if scheme in ("logit_normal", "mode") else "uniform"
        args.put("noise.distribution", drawn, "weighting_scheme", *[key] * (not is_sd3))
        if drawn == "logit_normal":
            # All scripts but SD3's count from the noisy end.
            mean = args.number("logit_mean") * (1 if is_sd3 else -1)
            args.put("noise.logit_mean", mean or 0.0, "logit_mean")
            args.carry("logit_std", "noise.logit_std", 1.0)
        if drawn == "mode" and args.number("mode_scale", 1.29) != 1.29:
            args.mark("left_out", "Impasto's is 1.29.", "mode_scale")
    elif sampling == "uniform":
        args.put("noise.distribution", "uniform", key)
    else:
        is_fixed = sampling == "flux_shift" and like != "flux1-dev"
        note = "The shift is Impasto's own for this model." * is_fixed
        args.put("noise.distribution", "logit_normal", key, note=note)
        args.carry("sigmoid_scale", "noise.logit_std", 1.0)
    if is_sd3:
        args.carry("training_shift", "noise.shift", 1.0)
    elif sampling in ("sigma", "shift"):
        args.carry("discrete_flow_shift", "noise.shift", 1.0 if is_anima else 3.0)
    elif sampling != "flux_shift":
        args.put("noise.shift", 1.0, key)


def _put_outputs(args: Section) -> None:
    args.carry("output_name", "save.name", "")
    shared.put_saved_type(args, "save_precision")
    args.idle("save_every_n_epochs")
    if args.whole("save_every_n_steps"):
        args.carry("save_every_n_steps", "save.every", 0)
    elif epochs := args.number("save_every_n_epochs"):
        args.put("save.every", Epochs(epochs), "save_every_n_epochs")
    logger = args.text("log_with", "tensorboard" if args.text("logging_dir") else "")
    if logger in ("tensorboard", "all"):
        args.put("log.tensorboard", True, "log_with", "logging_dir")
