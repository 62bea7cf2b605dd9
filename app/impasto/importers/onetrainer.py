"""Imports OneTrainer: a JSON config or preset, with its concepts and samples."""

import math
import re
from typing import Any

from impasto.importers import folders, models, shared
from impasto.importers.conversion import Choice, Conversion, Folder, LayerName, ShareOfRun
from impasto.importers.files import read_document
from impasto.importers.onetrainer_noise import put_noise
from impasto.importers.prompts import put_samples
from impasto.importers.section import Section, numbered
from impasto.settings.config_file import read_text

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
    "IDEOGRAM_4": "ideogram4",
}
_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3", "text_encoder_4")
_ENCODER_COUNTS = {"sdxl": 2, "flux1-dev": 2, "sd35-medium": 3, "sd35-large": 3}
_PART_KEYS = ("train", "learning_rate", "stop_training_after", "dropout_probability")
_OLD_FILTER_KEYS = {
    "layer_filter": ("lora_layers",),
    "layer_filter_preset": ("lora_layer_preset",),
    "layer_filter_regex": ("lora_layers_regex",),
}
# OneTrainer's GUI fills in the filter from the preset. These are for files with only the preset.
_LAYER_PRESETS = {"attn-only": r"attn|^layers.*attention", "blocks": r"transformer_block|^layers"}
_EXTENSIONS = "bmp jpg jpeg png tif tiff webp avif"
# Known settings, reported as having no effect unless the code below uses them.
# OneTrainer uses unmasked_probability only for inpainting models.
_UNDERSTOOD = """
    peft_type lora_rank lora_alpha lora_decompose lokr_dim lokr_decompose_factor lokr_full_matrix
    lora_model_name layer_filter layer_filter_preset layer_filter_regex embedding.placeholder
    embedding.token_count embedding.initial_embedding_text embedding.train learning_rate
    embedding_learning_rate learning_rate_cycles learning_rate_min_factor ema_decay
    ema_update_step_interval
    loss_weight_strength unmasked_weight unmasked_probability resolution save_every save_every_unit
    validate_after validate_after_unit sample_after sample_after_unit
"""
_UNDERSTOOD_IN_CONCEPTS = """
    type image.enable_resolution_override image.resolution_override balancing_strategy
    text.prompt_path text.keep_tags_count text.tag_delimiter
"""


def convert(conversion: Conversion, document: dict[str, Any]) -> None:
    aliases: dict[str, tuple[str, ...]] = dict(_OLD_FILTER_KEYS)
    if "transformer" not in document:  # Up to config version 8, its key was `prior`.
        aliases |= {f"transformer.{key}": (f"prior.{key}",) for key in (*_PART_KEYS, "model_name")}
    config = Section(conversion, document, aliases=aliases)
    parts = ("unet", "prior", "transformer", *_ENCODERS)
    config.idle(*_UNDERSTOOD.split(), *(f"{part}.{key}" for part in parts for key in _PART_KEYS))
    _put_model(config)
    _put_method(config)
    if config.flag("multi_gpu"):
        shared.put_gpus(config, shared.gpu_numbers(config, "device_indexes"), "device_indexes")
    _put_rates(config)
    optimizer = config.table("optimizer")
    shared.put_optimizer(optimizer, "optimizer", "ADAMW", optimizer)
    _put_training(config)
    put_noise(config)
    _put_data(config)
    _put_outputs(config)


def _put_model(config: Section) -> None:
    conversion, kind = config.conversion, config.text("model_type", "STABLE_DIFFUSION_15").upper()
    if kind not in _MODELS:
        raise conversion.unsupported(f"the model type {kind}")
    base = config.text("base_model_name", "stable-diffusion-v1-5/stable-diffusion-v1-5")
    if kind == "FLUX_2" and "flux.2-dev" in base.lower():
        raise conversion.unsupported("FLUX.2 dev")
    conversion.like = models.identify(base) or _MODELS[kind]
    config.mark("carried", "It tells the model's family.", "model_type")
    models.put_parts(config, "vae.model_name")
    if not conversion.is_unet and config.text("transformer.model_name"):
        source = models.put_model(config, "transformer.model_name")
        config.mark("left_out", "transformer.model_name is the model.", "base_model_name")
    else:
        source = models.put_model(config, "base_model_name", base)
    conversion.like = models.identify(source) or conversion.like
    if conversion.like == "sd15" and (skipped := config.whole(key := "text_encoder_layer_skip")):
        config.put("model.clip_skip", skipped + 1, key)
    if config.number(key := "transformer.guidance_scale", 1) != 1:
        config.copy(key, "train.guidance", 1.0)


def _denoiser(config: Section) -> str:
    return "unet" if config.conversion.is_unet else "transformer"


def _put_method(config: Section) -> None:
    match config.text("training_method", "FINE_TUNE").upper():
        case "LORA":
            _put_adapter(config)
            _put_layers(config)
        case "FINE_TUNE":
            config.put("train.method", "full", "training_method")
            _put_trained_layers(config)
        case "EMBEDDING":
            config.put("train.method", "embedding", "training_method")
            config.copy("embedding.placeholder", "data.trigger", "<embedding>")
            config.copy("embedding.token_count", "embedding.tokens", 1)
            config.copy("embedding.initial_embedding_text", "embedding.start", "*")
            return
        case other:
            raise config.conversion.unsupported(f"the method {other}")
    if not config.flag(f"{_denoiser(config)}.train", True):
        raise config.conversion.unsupported("the text encoder alone")


def _put_adapter(config: Section) -> None:
    kind = config.text("peft_type", "LORA").upper()
    if kind not in ("LORA", "LOHA", "LOKR"):
        raise config.conversion.unsupported(f"an adapter of the kind {kind}")
    if kind == "LORA" and config.flag("lora_decompose"):
        config.put("train.method", "dora", "training_method", "peft_type", "lora_decompose")
    else:
        config.put("train.method", kind.lower(), "training_method", "peft_type")
    config.copy("lokr_dim" if kind == "LOKR" else "lora_rank", "adapter.rank", 16)
    config.copy("lora_alpha", "adapter.alpha", 1.0)
    config.carry("dropout_probability", "adapter.dropout", 0.0)
    shared.put_lokr_factor(config, "lokr_decompose_factor")
    if kind == "LOKR" and config.flag("lokr_full_matrix"):
        config.mark("left_out", "A high adapter.rank keeps the factors whole.", "lokr_full_matrix")
    config.copy_path("lora_model_name", "adapter.start")


def _filter_patterns(config: Section) -> list[re.Pattern[str]]:
    """Read the layer filter. As in OneTrainer, an empty word matches every layer."""
    key = "layer_filter"
    words = [word.strip() for word in config.text(key).split(",")]
    if not config.text(key):
        words = [_LAYER_PRESETS.get(config.text("layer_filter_preset", "full"), "")]
    elif not config.flag("layer_filter_regex"):
        words = list(map(re.escape, words))
    return [config.pattern(key, word) for word in words]


def _put_trained_layers(config: Section) -> None:
    keys = "layer_filter", "layer_filter_preset"
    if not all(patterns := [each.pattern for each in _filter_patterns(config)]):
        return
    if config.flag("multi_gpu"):
        config.differs("On several GPUs, a full fine-tune trains every layer.", *keys)
    else:
        config.put("adapter.include", patterns, *keys)


def _put_layers(config: Section) -> None:
    key, patterns = "layer_filter", _filter_patterns(config)
    only_usual = config.text("layer_filter_preset") == "attn-mlp" and not config.text(key)

    def is_adapted(layer: LayerName) -> bool:
        is_named = any(pattern.search(layer.diffusers) for pattern in patterns)
        return is_named and not (only_usual and layer.kind)

    config.keep_layers(is_adapted, key, "layer_filter_preset")


def _put_rates(config: Section) -> None:
    is_embedding = config.conversion.method == "embedding"
    own = "embedding_learning_rate" if is_embedding else f"{_denoiser(config)}.learning_rate"
    _put_rate(config, "train.learning_rate", own, own if config.number(own) else "learning_rate")
    for part in _ENCODERS[: _ENCODER_COUNTS.get(config.conversion.like, 1)]:
        if dropout := config.number(key := f"{part}.dropout_probability"):
            note = "Impasto drops the caption, for all text encoders at once."
            config.put("data.caption_dropout", dropout, key, note=note)
        if not is_embedding and config.flag(f"{part}.train", True):
            _put_rate(config, "train.text_learning_rate", f"{part}.learning_rate", f"{part}.train")
            if config.conversion.method == "full":
                config.mark("changed", shared.NO_TOKEN_TABLES, f"{part}.train")
            _check_stop(config, f"{part}.stop_training_after")


def _check_stop(config: Section, key: str) -> None:
    unit, count = config.text(f"{key}_unit", "EPOCH"), config.number(key, 30)
    outlasts_run = unit == "EPOCH" and count >= config.whole("epochs", 100)
    if count and unit != "NEVER" and not outlasts_run:
        config.differs("Text encoders are trained to the end of the run.", key)


def _put_rate(config: Section, ours: str, own: str, *keys: str) -> None:
    """Choose a part's `own` rate or else the main one, with OneTrainer's sqrt batch scaling."""
    rate = config.number(own) or config.number("learning_rate", 3e-6)
    scaler = config.text("learning_rate_scaler", "NONE")
    batch = config.whole("batch_size", 1) if re.search("BATCH|BOTH", scaler) else 1
    batch *= config.conversion.gpu_count if scaler.startswith("GLOBAL") else 1
    batch *= config.whole("gradient_accumulation_steps", 1) if re.search("ACC|BOTH", scaler) else 1
    if scaler != "NONE":
        keys += ("learning_rate_scaler",)
    config.put(ours, rate * math.sqrt(abs(batch)), *keys, own)


def _put_training(config: Section) -> None:
    config.copy("epochs", "train.epochs", 100)
    config.copy("batch_size", "train.batch_size", 1)
    config.copy("gradient_accumulation_steps", "train.accumulation", 1)
    # A null turns clipping off.
    config.copy("clip_grad_norm", "train.clip_norm", 0.0 if config.has("clip_grad_norm") else 1.0)
    key = "learning_rate_scheduler"
    name, note = config.text(key, "CONSTANT").lower(), ""
    if name == "cosine_with_restarts":
        note = "The rate jumps back up, in place of rising in a wave."
    schedule = shared.put_schedule(config, key, name.replace("hard_", ""), note)
    if schedule != "constant":
        config.carry("learning_rate_min_factor", "train.min_rate_ratio", 0.0)
    if schedule == "cosine_restarts":
        cycles = round(config.number("learning_rate_cycles", 1))
        config.put("train.cycles", cycles, "learning_rate_cycles")
    # Up to 1, the warm-up is a share of the run. Above 1 it counts batches, not optimizer steps.
    warmup = config.number("learning_rate_warmup_steps", 200)
    steps = int(warmup / max(1, config.whole("gradient_accumulation_steps", 1)))
    length = ShareOfRun(warmup) if 0 < warmup <= 1 else steps
    config.put("train.warmup_steps", length, "learning_rate_warmup_steps")
    if config.text("ema", "OFF") != "OFF":
        # Impasto updates the EMA at every step, so convert to the equivalent per-step decay.
        interval = max(1, config.whole("ema_update_step_interval", 5))
        decay = round(abs(config.number("ema_decay", 0.999)) ** (1 / interval), 8)
        config.put("train.ema", decay, "ema", "ema_decay", "ema_update_step_interval")


def _put_data(config: Section) -> None:
    for concept in _enabled(config, "concepts", "concept_file_name"):
        repeats = "repeats" if concept.has("repeats") else "balancing"
        if concept.text("type") == "VALIDATION" or concept.flag("validation_concept"):
            concept.leave_all("left_out", shared.OWN_VALIDATION)
        elif concept.number(repeats, 1) <= 0 or concept.number("loss_weight", 1) == 0:
            concept.leave_all("idle")
        elif concept.text("path"):
            _add_concept(config, concept, repeats)
        else:
            concept.leave_all("left_out", "This concept names no folder.")
    if not config.conversion.folders:
        config.conversion.folders.append(Folder())
        _put_sizes(config, "resolution")
    config.put("data.upscale", True, "aspect_ratio_bucketing")
    folders.put_buckets(config, "aspect_ratio_bucketing", True)
    config.put("data.caption_lines", "random", "text.prompt_source")
    config.put("data.masks", "auto" if config.flag("masked_training") else "off", "masked_training")
    if config.flag("masked_training"):
        config.copy("unmasked_weight", "data.unmasked_weight", 0.1)


def _enabled(config: Section, key: str, file_key: str) -> list[Section]:
    """Return the concepts or samples that are enabled, from the config or from their own file."""
    conversion, file, tables = config.conversion, None, []
    if config.get(key) is not None:
        tables = config.take(key)
        config.idle(file_key)
    elif file := config.companion(file_key, f"training_{key}/{key}.json", key == "concepts"):
        tables = Section(conversion, {key: read_document(file)}, file=file).take(key)
    entries = list(numbered(conversion, key, tables, file=file))
    for entry in entries:
        entry.idle("enabled")
        if not entry.flag("enabled", True):
            entry.leave_all("idle")
    return [entry for entry in entries if entry.flag("enabled", True)]


def _add_concept(config: Section, concept: Section, repeats: str) -> None:
    concept.idle(*_UNDERSTOOD_IN_CONCEPTS.split())
    folder = folders.add_folder(concept, "path", _EXTENSIONS)
    if concept.text("type") == "PRIOR_PREDICTION":
        concept.put("folder.regularisation", True, "type")
        concept.put("folder.balance", False)
        concept.put("prior.target", "model", "type")
        concept.copy("loss_weight", "prior.weight", 1.0)
    else:
        concept.copy("loss_weight", "folder.loss_weight", 1.0)
    concept.copy("include_subdirectories", "folder.subfolders", False)
    concept.copy("image.enable_random_flip", "folder.flip", False)
    if config.conversion.method == "embedding":
        concept.put("folder.trigger_insertion", "off")
    if concept.flag("image.enable_resolution_override"):
        sizes = _put_sizes(concept, "image.resolution_override")
    else:
        sizes = _put_sizes(config, "resolution")
    # OneTrainer draws one resolution per sample. Impasto trains each, so divide the repeats.
    count, keys = concept.number(repeats, 1) / len(sizes), (repeats, "balancing_strategy")
    if concept.text("balancing_strategy", "REPEATS") == "REPEATS":
        concept.put("folder.repeats", count, *keys)
    else:
        folder.samples = Choice(count, concept.sources(*keys))
    _add_captions(concept)


def _put_sizes(section: Section, key: str) -> set[int]:
    return folders.put_sizes(section, key, section.text(key, "512").split(","))


def _add_captions(concept: Section) -> None:
    source = concept.text(key := "text.prompt_source", "sample")
    concept.put("data.caption_lines", "random", key)
    if source == "filename":
        concept.put("folder.caption_source", "filename", key)
    elif source == "concept":
        file = concept.companion("text.prompt_path")
        if file and (text := read_text(file).strip()):
            concept.put("folder.caption_source", "default", key)
            concept.put("folder.default_caption", text, "text.prompt_path")
        else:
            reason = "Captions come from the files beside the pictures: the concept has no prompts."
            concept.differs(reason, key)
    varies_tags = folders.put_shuffling(concept, "text.enable_tag_shuffling")
    if _put_tag_dropout(concept) or varies_tags:
        kept = max(0, concept.whole("text.keep_tags_count", 1))
        concept.put("folder.keep_tags", kept, "text.keep_tags_count")
        delimiter = concept.exact_text(key := "text.tag_delimiter", ",")
        concept.put("folder.tag_separator", delimiter, key)
        # Impasto adds a space after the joiner itself.
        concept.put("folder.tag_joiner", delimiter.rstrip(" ") or delimiter, key)


def _put_tag_dropout(concept: Section) -> bool:
    keys = [f"text.tag_dropout_{name}" for name in ("enable", "mode", "special_tags_mode")]
    if not concept.flag(keys[0]):
        return False
    if (concept.text(keys[1], "FULL"), concept.text(keys[2], "NONE")) == ("RANDOM", "NONE"):
        concept.mark("carried", "", *keys[:2])
    else:
        concept.differs("All tags but the kept ones are dropped alike, each on its own.", *keys)
    return folders.put_tag_dropout(concept, "text.tag_dropout_probability")


def _put_outputs(config: Section) -> None:
    samples = _enabled(config, "samples", "sample_definition_file_name")
    for sample in samples:
        sample.idle("frames", "length")
    put_samples(samples, "diffusion_steps", "cfg_scale", frames="")
    if destination := config.text("output_model_destination"):
        config.put("save.name", shared.file_stem(destination), "output_model_destination")
    if config.conversion.method != "full":
        shared.put_saved_dtype(config, "output_dtype", "FLOAT_32")
    config.copy("tensorboard", "log.tensorboard", True)
    _put_interval(config, "save_every", "save.every", 1, "NEVER")
    _put_interval(config, "sample_after", "sample.every", 10, "MINUTE")
    # OneTrainer validates on separate concepts, and holds nothing out of the training ones.
    note = "Validation loss is measured on training pictures." if config.flag("validation") else ""
    config.put("validation.pictures", 0, "validation", note=note)
    if config.flag("validation"):
        _put_interval(config, "validate_after", "validation.every", 1, "EPOCH")


def _put_interval(config: Section, key: str, ours: str, default: int, default_unit: str) -> None:
    keys = key, (unit_key := f"{key}_unit")
    count, unit = config.number(key, default), config.text(unit_key, default_unit)
    if unit in ("EPOCH", "STEP") and count:
        config.put(f"{ours}_epochs" if unit == "EPOCH" else ours, max(1, round(count)), *keys)
    elif unit != "NEVER":
        config.mark("left_out", f"Impasto counts steps, not time. It chooses {ours} itself.", *keys)
    elif ours == "sample.every":
        config.put(ours, 0, unit_key)
