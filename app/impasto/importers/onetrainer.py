"""OneTrainer: a JSON config or preset, with its concepts and samples."""

import math
import re
from typing import Any

from impasto.importers import shared
from impasto.importers.conversion import Conversion, Epochs, LayerFilter, LayerName, ShareOfRun
from impasto.importers.onetrainer_data import put_concepts, put_samples
from impasto.importers.section import Section

_MODELS = {
    "STABLE_DIFFUSION_15": "sd15",
    "STABLE_DIFFUSION_XL_10_BASE": "sdxl",
    "STABLE_DIFFUSION_35": "sd35-medium",
    "FLUX_DEV_1": "flux1-dev",
    "CHROMA_1": "chroma1-hd",
    "FLUX_2": "flux2-klein-4b",
    "Z_IMAGE": "z-image",
    "QWEN": "qwen-image",
    "KREA_2": "krea2",
    "ANIMA": "anima",
}
_METHODS = {"FINE_TUNE": "full", "EMBEDDING": "embedding"}
_ADAPTERS = {"LORA": "lora", "LOHA": "loha", "LOKR": "lokr"}
_DISTRIBUTIONS = {"UNIFORM": "uniform", "LOGIT_NORMAL": "logit_normal"}
_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3", "text_encoder_4")
_ENCODER_COUNTS = {"sdxl": 2, "flux1-dev": 2, "sd35-medium": 3, "sd35-large": 3}
_PART_KEYS = ("train", "learning_rate", "stop_training_after", "dropout_probability")
_OLD_FILTER_KEYS = {
    "layer_filter": ("lora_layers",),
    "layer_filter_preset": ("lora_layer_preset",),
    "layer_filter_regex": ("lora_layers_regex",),
}
# Its window fills in the filter from the preset. These stand in where a file has only the preset.
_LAYER_PRESETS = {"attn-only": r"attn|^layers.*attention", "blocks": r"transformer_block|^layers"}
_ADAPTER_KEYS = """
    peft_type lora_rank lora_alpha lora_decompose lokr_dim lokr_decompose_factor lokr_full_matrix
    lora_model_name layer_filter layer_filter_preset layer_filter_regex
""".split()  # noqa: SIM905


def convert(conversion: Conversion, document: dict[str, Any]) -> None:
    # Up to version 8 of the file, the transformer was called the prior.
    is_old = "transformer" not in document
    aliases = {f"transformer.{k}": (f"prior.{k}",) for k in (*_PART_KEYS, "model_name") if is_old}
    config = Section(conversion, document, aliases=aliases | _OLD_FILTER_KEYS)
    _put_model(config)
    _put_method(config)
    if config.flag("multi_gpu"):
        named = shared.gpu_numbers(config, "device_indexes")
        shared.put_gpus(config, named, "multi_gpu", "device_indexes")
    _put_rates(config)
    optimizer = Section(conversion, document.get("optimizer") or {}, "optimizer.")
    shared.put_optimizer(optimizer, "optimizer", "ADAMW", optimizer)
    _put_training(config)
    _put_noise(config)
    put_concepts(config)
    put_samples(config)
    _put_outputs(config)


def _put_model(config: Section) -> None:
    conversion, kind = config.conversion, config.text("model_type", "STABLE_DIFFUSION_15").upper()
    if kind not in _MODELS:
        raise shared.cannot_train(conversion, f"the model type {kind}")
    base = config.text("base_model_name", "stable-diffusion-v1-5/stable-diffusion-v1-5")
    if kind == "FLUX_2" and "flux.2-dev" in base.lower():
        raise shared.cannot_train(conversion, "FLUX.2 dev")
    conversion.like = conversion.identify(base) or _MODELS[kind]
    config.mark("carried", "It tells the model's family.", "model_type")
    shared.put_parts(config, ["vae.model_name"])
    if _denoiser(config) == "transformer" and config.text("transformer.model_name"):
        source = shared.put_model(config, "transformer.model_name")
        config.mark("left_out", "transformer.model_name is the model.", "base_model_name")
    else:
        source = shared.put_model(config, "base_model_name", base)
    conversion.like = conversion.identify(source) or conversion.like


def _denoiser(config: Section) -> str:
    return "unet" if config.conversion.like in ("sd15", "sdxl") else "transformer"


def _put_method(config: Section) -> None:
    method = config.text("training_method", "FINE_TUNE").upper()
    config.idle(*_ADAPTER_KEYS, "embedding.placeholder", "embedding.token_count")
    config.idle("embedding.initial_embedding_text", "embedding.train")
    if method == "LORA":
        _put_adapter(config)
    elif method in _METHODS:
        config.put("train.method", _METHODS[method], "training_method")
    else:
        raise shared.cannot_train(config.conversion, f"the method {method}")
    if method == "EMBEDDING":
        config.carry("embedding.placeholder", "data.trigger", "<embedding>")
        config.carry("embedding.token_count", "embedding.tokens", 1)
        config.carry("embedding.initial_embedding_text", "embedding.start", "*")
    elif not config.flag(f"{_denoiser(config)}.train", True):
        raise shared.cannot_train(config.conversion, "the text encoder alone")
    else:
        _put_layers(config)


def _put_adapter(config: Section) -> None:
    kind = config.text("peft_type", "LORA").upper()
    if kind not in _ADAPTERS:
        raise shared.cannot_train(config.conversion, f"an adapter of the kind {kind}")
    is_dora = kind == "LORA" and config.flag("lora_decompose")
    keys = ("training_method", "peft_type", *["lora_decompose"] * is_dora)
    config.put("train.method", "dora" if is_dora else _ADAPTERS[kind], *keys)
    config.carry("lokr_dim" if kind == "LOKR" else "lora_rank", "adapter.rank", 16)
    config.carry("lora_alpha", "adapter.alpha", 1.0)
    if kind == "LOKR" and config.whole("lokr_decompose_factor", -1) > 0:
        config.carry("lokr_decompose_factor", "adapter.factor", -1)
    if kind == "LOKR" and config.flag("lokr_full_matrix"):
        config.mark("left_out", "A high adapter.rank keeps the factors whole.", "lokr_full_matrix")
    shared.put_start(config, "lora_model_name")


def _put_layers(config: Section) -> None:
    key, preset = "layer_filter", config.text("layer_filter_preset", "full")
    # An empty entry matches every layer there too.
    words = [word.strip() for word in config.text(key).split(",")]
    if config.conversion.value("train.method") == "full":
        if all(words):
            config.differs("A full fine-tune trains every layer, not those of the filter.", key)
        return
    if not config.text(key):
        words = [_LAYER_PRESETS.get(preset, "")]
    elif not config.flag("layer_filter_regex"):
        words = list(map(re.escape, words))
    patterns = [config.pattern(key, word) for word in words]
    only_usual = preset == "attn-mlp" and not config.text(key)

    def is_adapted(layer: LayerName) -> bool:
        is_named = any(pattern.search(layer.diffusers) for pattern in patterns)
        return is_named and not (only_usual and layer.kind)

    sources = config.choice(None, key, "layer_filter_preset").sources
    config.conversion.layers = LayerFilter(is_adapted, sources)


def _put_rates(config: Section) -> None:
    conversion = config.conversion
    is_embedding = conversion.value("train.method") == "embedding"
    parts = ("unet", "prior", "transformer", *_ENCODERS)
    config.idle(*(f"{part}.{key}" for part in parts for key in _PART_KEYS))
    config.idle("learning_rate", "embedding_learning_rate")
    own = "embedding_learning_rate" if is_embedding else f"{_denoiser(config)}.learning_rate"
    _put_rate(config, own, "train.learning_rate")
    for part in _ENCODERS[: _ENCODER_COUNTS.get(conversion.like, 1)]:
        if dropout := config.number(key := f"{part}.dropout_probability"):
            note = "Impasto drops the caption, for all text encoders at once."
            config.put("data.caption_dropout", dropout, key, note=note)
        if not is_embedding and config.flag(f"{part}.train", True):
            _put_rate(config, f"{part}.learning_rate", "train.text_learning_rate", f"{part}.train")
            is_stopped = config.text(f"{part}.stop_training_after_unit", "EPOCH") != "NEVER"
            if is_stopped and config.number(key := f"{part}.stop_training_after", 30):
                config.differs("Text encoders are trained to the end of the run.", key)


def _put_rate(config: Section, own: str, ours: str, *others: str) -> None:
    rate = config.number(own) or config.number("learning_rate", 3e-6)
    scaler = config.text("learning_rate_scaler", "NONE")
    batch = config.whole("batch_size", 1) if re.search("BATCH|BOTH", scaler) else 1
    batch *= config.conversion.gpu_count if scaler.startswith("GLOBAL") else 1
    summed = config.whole("gradient_accumulation_steps", 1) if re.search("ACC|BOTH", scaler) else 1
    keys = [*others, own, *["learning_rate_scaler"] * (scaler != "NONE")]
    keys += ["learning_rate"] * (not others and not config.number(own))
    config.put(ours, rate * math.sqrt(abs(batch * summed)), *(keys if others else keys[::-1]))


def _put_training(config: Section) -> None:
    config.carry("epochs", "train.epochs", 100)
    config.carry("batch_size", "train.batch_size", 1)
    config.carry("gradient_accumulation_steps", "train.accumulation", 1)
    is_unclipped = config.has("clip_grad_norm") and config.get("clip_grad_norm") is None
    norm = 0.0 if is_unclipped else config.number("clip_grad_norm", 1)
    config.put("train.clip_norm", norm, "clip_grad_norm")
    name = config.text("learning_rate_scheduler", "CONSTANT").lower()
    note = "The rate jumps back up, in place of rising in a wave." * (
        name == "cosine_with_restarts"
    )
    config.idle("learning_rate_cycles", "ema_decay", "ema_update_step_interval")
    schedule = shared.put_schedule(
        config, "learning_rate_scheduler", name.replace("hard_", ""), note
    )
    if schedule == "cosine_restarts":
        config.put(
            "train.cycles", round(config.number("learning_rate_cycles", 1)), "learning_rate_cycles"
        )
    # Above 1 it counts batches, not optimizer steps.
    warmup = config.number("learning_rate_warmup_steps", 200)
    steps = int(warmup / max(1, config.whole("gradient_accumulation_steps", 1)))
    length = ShareOfRun(warmup) if 0 < warmup <= 1 else steps
    config.put("train.warmup_steps", length, "learning_rate_warmup_steps")
    if config.text("ema", "OFF") != "OFF":
        # Ours is updated at every step, so this decay reaches as far back.
        interval = max(1, config.whole("ema_update_step_interval", 5))
        decay = round(abs(config.number("ema_decay", 0.999)) ** (1 / interval), 8)
        config.put("train.ema", decay, "ema", "ema_decay", "ema_update_step_interval")


def _put_noise(config: Section) -> None:
    config.carry("offset_noise_weight", "noise.offset", 0.0)
    zero_snr = "rescale_noise_scheduler_to_zero_terminal_snr"
    config.carry(zero_snr, "model.zero_terminal_snr", False)
    if config.flag("force_v_prediction") or config.flag(zero_snr):
        config.put("model.prediction", "v", "force_v_prediction", zero_snr)
    elif config.flag("force_epsilon_prediction"):
        config.put("model.prediction", "epsilon", "force_epsilon_prediction")
    config.idle("loss_weight_strength")
    if config.text("loss_weight_fn") == "MIN_SNR_GAMMA":
        gamma = config.number("loss_weight_strength", 5)
        config.put("noise.min_snr_gamma", gamma, "loss_weight_fn", "loss_weight_strength")
    if _denoiser(config) == "unet":
        return
    key = "timestep_distribution"
    drawn = _DISTRIBUTIONS.get(config.text(key, "UNIFORM"))
    if drawn is None:
        config.mark("left_out", "Impasto lacks it, and uses the model's usual one.", key)
    else:
        config.put("noise.distribution", drawn, key)
    if drawn == "logit_normal":
        config.carry("noising_bias", "noise.logit_mean", 0.0)
        config.put("noise.logit_std", config.number("noising_weight") + 1, "noising_weight")
    if config.flag("dynamic_timestep_shifting"):
        config.idle("timestep_shift")
        reason = "The shift follows the picture's size, where the model's scheduler does so."
        config.mark("changed", reason, "dynamic_timestep_shifting")
    else:
        config.carry("timestep_shift", "noise.shift", 1.0)


def _put_outputs(config: Section) -> None:
    if destination := config.text("output_model_destination"):
        config.put("save.name", shared.file_stem(destination), "output_model_destination")
    if config.conversion.value("train.method") != "full":
        shared.put_saved_type(config, "output_dtype", "FLOAT_32")
    config.carry("tensorboard", "log.tensorboard", True)
    _put_interval(config, "save_every", "save.every", "NEVER")
    if config.conversion.value("sample.every") is None:
        _put_interval(config, "sample_after", "sample.every", "MINUTE", 10)
    # It validates on concepts of their own, and trains on every picture of the others.
    note = "Validation loss is measured on training pictures." * config.flag("validation")
    config.put("validation.pictures", 0, "validation", note=note)
    if config.flag("validation"):
        _put_interval(config, "validate_after", "validation.every", "EPOCH")
    config.idle("validate_after", "validate_after_unit", "sample_after", "sample_after_unit")


def _put_interval(
    config: Section, key: str, ours: str, default_unit: str, default: int = 1
) -> None:
    keys = key, f"{key}_unit"
    count, unit = config.number(key, default), config.text(keys[1], default_unit)
    config.idle(*keys)
    if unit in ("EPOCH", "STEP") and count:
        config.put(ours, Epochs(count) if unit == "EPOCH" else round(count), *keys)
    elif unit == "NEVER" and ours == "sample.every":
        config.put(ours, 0, keys[1])
    elif unit != "NEVER":
        config.mark("left_out", f"Impasto counts steps, not time. It chooses {ours} itself.", *keys)
