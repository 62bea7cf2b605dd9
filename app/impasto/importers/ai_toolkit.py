"""Imports an ai-toolkit job: YAML, or the same as JSON from its web UI."""

import json
import math
from pathlib import Path
from typing import Any

from impasto.importers import folders, models, shared
from impasto.importers.ai_toolkit_slider import SLIDERS, put_slider, put_strengths
from impasto.importers.conversion import Choice, Conversion, Folder, LayerName
from impasto.importers.kohya_layers import is_in_resnet
from impasto.importers.prompts import put_pictures, put_samples
from impasto.importers.section import Section, numbered
from impasto.importers.timesteps import level_at, put_range
from impasto.models.specs import family_spec
from impasto.settings.adapter import MAX_RANK
from impasto.settings.values import as_list

_ARCHITECTURES = {
    "sd1": "sd15",
    "sd15": "sd15",
    "sdxl": "sdxl",
    "sd3": "sd35-large",
    "flux": "flux1-dev",
    "flux_kontext": "flux1-kontext",
    "chroma": "chroma1-hd",
    "flux2_klein_4b": "flux2-klein-4b",
    "flux2_klein_9b": "flux2-klein-9b",
    "flux3": "flux3-klein",
    "zimage": "z-image",
    "qwen_image": "qwen-image",
    "qwen_image_edit": "qwen-image-edit",
    "qwen_image_edit_plus": "qwen-image-edit-2509",
    "qwen_image_2": "qwen-image-2.1",
    "krea2": "krea2",
    "anima": "anima",
    "ideogram4": "ideogram4",
    "wan21": "wan2.1-t2v-14b",
    "wan21_i2v": "wan2.1-i2v-14b-480p",
    "wan22_14b": "wan2.2-t2v-a14b",
    "wan22_14b_i2v": "wan2.2-i2v-a14b",
    "wan22_5b": "wan2.2-ti2v-5b",
    "ltx2.3": "ltx-2.3",
    "ltx2.5": "ltx-2.5",
    "minimax_h3_image": "minimax-h3-image",
    "minimax_h3": "minimax-h3",
    "wan21:1b": "wan2.1-t2v-1.3b",
    "wan21_i2v:14b": "wan2.1-i2v-14b-720p",
    "qwen_image:2512": "qwen-image-2512",
    "qwen_image_edit_plus:2511": "qwen-image-edit-2511",
    "zimage:turbo": "z-image-turbo",
    "krea2:turbo": "krea2-turbo",
}
# Older files have model.is_NAME in place of model.arch.
_OLD_ARCHITECTURES = {"xl": "sdxl", "v3": "sd3", "flux": "flux", "v2": "sd2"} | {
    name: name for name in ("pixart", "pixart_sigma", "auraflow", "lumina2", "ssd", "vega")
}
_TRAINERS = ("sd_trainer", "diffusion_trainer", "ui_trainer", "textual_inversion_trainer")
_ADAPTERS = {"lora": "lora", "lierla": "lora", "locon": "lora", "dora": "dora", "lokr": "lokr"}
# For these models ai-toolkit uses the publishers' layer names, not those of diffusers.
_ORIGINAL_NAMES = ("chroma", "flux2", "flux3", "ideogram4", "krea2", "minimax-h3", "qwen-image-2.1")
# ai-toolkit shifts these models' noise as their samplers do, whatever the picture's size.
_FIXED_SHIFTS = {"flux3-klein": 6.93, "minimax-h3": 12.0}
_ONLY = "network.network_kwargs.only_if_contains"
_IGNORED = "network.network_kwargs.ignore_if_contains"
# Wan 2.2 A14B's experts, with their names in a model that holds both.
_EXPERTS = {"high_noise": "transformer_1", "low_noise": "transformer_2"}
_PICTURES = "jpg jpeg png webp"
_CLIPS = "mp4 avi mov webm mkv wmv m4v flv"
_PROMPT_OPTIONS = {
    "steps": "sample_steps",
    "l": "guidance_scale",
    "cfg": "guidance_scale",
    "frames": "num_frames",
    "m": "network_multiplier",
} | {same: same for same in ("seed", "num_frames", "fps", "ctrl_img")}
# Known settings, reported as having no effect unless the code below uses them.
_UNDERSTOOD = """
    job type model.arch network.linear network.alpha network.lokr_full_rank network.transformer_only
    network.conv network.conv_alpha
    train.train_unet train.lr train.text_encoder_lr train.train_text_encoder train.timestep_type
    train.ema_config.use_ema train.ema_config.ema_decay train.reg_weight sample.sample_every
    train.diff_output_preservation_multiplier train.diff_output_preservation_class
"""
# ai-toolkit's keep_tokens protects tags from dropout only, not from shuffling.
_UNDERSTOOD_IN_DATA = """
    trigger_word caption_ext keep_tokens mask_path mask_min_value invert_mask num_frames fps
    shrink_video_to_frames do_i2v token_dropout_rate
"""


def convert(conversion: Conversion, document: dict[str, Any]) -> None:
    # If the job has no name, keep the placeholder, so that data/[name] does not become data/.
    name = json.dumps(Section(conversion, document).text("config.name") or "[name]")[1:-1]
    top = Section(conversion, json.loads(json.dumps(document).replace("[name]", name)))
    first, *others = top.take("config.process") or [{}]
    job = Section(conversion, first)
    if job.text("type") not in (*_TRAINERS, *SLIDERS):
        raise conversion.unsupported(f"the job {top.text('job')}/{job.text('type')}")
    for number, table in enumerate(others, start=2):
        other = Section(conversion, table, f"process[{number}].")
        other.leave_all("attention", "A run is one job.")
    top.carry("config.name", "save.name", "")
    job.idle(*_UNDERSTOOD.split())
    _put_model(job)
    _put_method(job)
    if job.text("type") in SLIDERS:
        put_slider(job)
    _put_optimizer(job)
    _put_training(job)
    _put_noise(job)
    for data in numbered(conversion, "datasets", job.take("datasets")):
        _add_data_set(job, data)
    if job.flag(key := "train.diff_output_preservation"):
        job.put("prior.target", "model", key)
        job.carry(f"{key}_class", "prior.subject", "")
        job.copy(f"{key}_multiplier", "prior.weight", 1.0)
    elif any(folder.is_regularisation for folder in conversion.folders):
        job.copy("train.reg_weight", "prior.weight", 1.0)
    _put_samples(job.table("sample"))


def _put_model(job: Section) -> None:
    conversion, older = job.conversion, {f"model.is_{n}": a for n, a in _OLD_ARCHITECTURES.items()}
    flags = list(filter(job.flag, older))
    variant = job.text("model.arch", older[flags[0]] if flags else "sd1")
    architecture = variant.partition(":")[0]
    if architecture not in _ARCHITECTURES:
        raise conversion.unsupported(f"the architecture {architecture}")
    if architecture == "krea2" and job.flag("model.model_kwargs.edit"):
        raise conversion.unsupported("editing with Krea 2")
    source = models.put_model(job, "model.name_or_path")
    if source.lower().startswith("ostris/flex"):
        raise conversion.unsupported("Flex")
    told = _ARCHITECTURES.get(variant, _ARCHITECTURES[architecture])
    conversion.like = models.identify(source) or told
    job.mark("carried", "It tells the model's family.", *(flags or ["model.arch"]))
    models.put_parts(job, "model.vae_path", ["model.te_name_or_path"])
    models.put_training_adapter(job, "model.assistant_lora_path")
    job.copy_path("model.inference_lora_path", "sample.speed_lora")
    if job.flag("model.is_v_pred"):
        job.put("model.prediction", "v", "model.is_v_pred")


def _has_table(job: Section, table: str) -> bool:
    return any(name.startswith(f"{table}.") for name in job.conversion.given)


def _put_method(job: Section) -> None:
    if _has_table(job, "adapter"):
        raise job.conversion.unsupported(f"a {job.text('adapter.type', 'T2I')} adapter")
    if _has_table(job, "network"):
        _put_adapter(job)
    elif _has_table(job, "embedding"):
        job.put("train.method", "embedding", "embedding.trigger")
        job.copy("embedding.trigger", "data.trigger", "custom_embedding")
        job.copy("embedding.tokens", "embedding.tokens", 4)
        job.copy("embedding.init_words", "embedding.start", "*")
    else:
        job.put("train.method", "full", "network")
    if job.conversion.method != "embedding" and not job.flag("train.train_unet", True):
        raise job.conversion.unsupported("the text encoder alone")
    job.carry("trigger_word", "data.trigger", "")


def _put_adapter(job: Section) -> None:
    kind = job.text("network.type", "lora").lower()
    if kind not in _ADAPTERS:
        raise job.conversion.unsupported(f"an adapter of the kind {kind}")
    job.put("train.method", _ADAPTERS[kind], "network.type")
    rank = "network.rank" if job.whole("network.rank") else "network.linear"
    alpha = "network.linear_alpha" if job.number("network.linear_alpha") else "network.alpha"
    job.idle(alpha)
    if kind == "lokr" and job.flag("network.lokr_full_rank", True):
        # A rank higher than any layer can use keeps LoKr's factors full-rank.
        for ours in ("adapter.rank", "adapter.conv_rank"):
            job.put(ours, MAX_RANK, "network.lokr_full_rank")
    else:
        job.copy(rank, "adapter.rank", 4)
        # On transformers ai-toolkit ignores alpha and uses the rank, which is Impasto's default.
        if job.conversion.is_unet:
            job.copy(alpha, "adapter.alpha", 1.0)
        job.carry("network.conv", "adapter.conv_rank", 0)
        if job.whole("network.conv"):
            job.carry("network.conv_alpha", "adapter.conv_alpha", 0.0)
    job.carry("network.dropout", "adapter.dropout", 0.0)
    for name in ("rank_dropout", "module_dropout"):
        job.carry(f"network.network_kwargs.{name}", f"adapter.{name}", 0.0)
    shared.put_lokr_factor(job, "network.lokr_factor")
    _put_layers(job)
    job.copy_path("network.pretrained_lora_path", "adapter.start")


def _put_layers(job: Section) -> None:
    only, ignored = ([str(word) for word in as_list(job.get(key, []))] for key in (_ONLY, _IGNORED))
    is_unet = job.conversion.is_unet
    root, dot = ("lora_unet.", "_") if is_unet else ("lora_transformer.", "$$")
    starts = [root + expert for expert in _put_experts(job, only, ignored)]
    kinds = "", "modulation", "reference"
    has_resnets = "adapter.conv_rank" in job.conversion.choices
    is_whole = not is_unet and not job.flag("network.transformer_only", True)

    def is_chosen(name: str) -> bool:
        is_named = any(word in name or word in name.replace(".", dot) for word in only)
        return (is_named or not only) and not any(word in name for word in ignored)

    def is_adapted(layer: LayerName) -> bool:
        uses_original = job.conversion.like.startswith(_ORIGINAL_NAMES)
        name = layer.original if uses_original else layer.diffusers
        is_reached = is_whole or layer.kind in kinds or (has_resnets and is_in_resnet(layer))
        return is_reached and any(is_chosen(start + name) for start in starts)

    job.keep_layers(is_adapted, *filter(job.get, (_ONLY, _IGNORED)))


def _put_experts(job: Section, only: list[str], ignored: list[str]) -> list[str]:
    """Choose Wan 2.2's expert, and return the name prefixes of the layers to train."""
    keys = {expert: f"model.model_kwargs.train_{expert}" for expert in _EXPERTS}
    job.idle(*keys.values())
    if not job.conversion.like.endswith("a14b"):
        return [""]
    experts = [expert for expert, key in keys.items() if job.flag(key, True)]
    if not experts:
        raise job.conversion.unsupported("Wan 2.2 with neither of its experts")
    if len(experts) == 1:
        job.put("model.expert", experts[0], *keys.values())
        return [""]
    # Even with both experts on, a layer filter can exclude one.
    for expert, other in (experts, experts[::-1]):
        whole = f"transformer.{_EXPERTS[other]}.blocks."
        is_named_alone = only and all(_EXPERTS[expert] in word for word in only)
        if is_named_alone or any(_EXPERTS[other] in word and word in whole for word in ignored):
            job.put("model.expert", expert, _ONLY if is_named_alone else _IGNORED)
            return [f"{_EXPERTS[expert]}."]
    if any(name in word for name in _EXPERTS.values() for word in (*only, *ignored)):
        job.differs("Both experts get an adapter on every layer that is chosen for either.")
    return [f"{name}." for name in _EXPERTS.values()]


def _put_optimizer(job: Section) -> None:
    is_embedding = job.conversion.method == "embedding"
    rates = {"train.learning_rate": "train.embedding_lr" if is_embedding else "train.unet_lr"}
    if job.flag("train.train_text_encoder"):
        rates["train.text_learning_rate"] = "train.text_encoder_lr"
    finds_its_rate = job.text("train.optimizer").lower().startswith(("prodigy", "dadapt"))
    for ours, own in rates.items():
        rate = job.number(key := own if job.number(own) else "train.lr", 1e-6)
        # For Prodigy and D-Adaptation, ai-toolkit replaces a rate below 0.1 with 1.
        job.put(ours, 1.0 if finds_its_rate and rate < 0.1 else rate, key)
    shared.put_optimizer(job, "train.optimizer", "adamw", job.table("train.optimizer_params"))
    name, note = job.text("train.lr_scheduler", "constant"), ""
    if name == "linear":
        name, note = "constant", "Its linear schedule rises from a third of the rate."
    # ai-toolkit's cosine_with_restarts has a single cycle, so it is plain cosine.
    shared.put_schedule(job, "train.lr_scheduler", name.removesuffix("_with_restarts"), note)
    warmup = 1000 if name == "constant_with_warmup" else 0
    job.copy("train.lr_scheduler_params.num_warmup_steps", "train.warmup_steps", warmup)


def _put_training(job: Section) -> None:
    newer, older = "train.gradient_accumulation", "train.gradient_accumulation_steps"
    # With the older key, ai-toolkit's steps count batches. Ours count optimizer steps.
    batches = max(1, job.whole(older, 1))
    job.put("train.accumulation", job.whole(newer, 1) * batches, newer, older)

    def copy_steps(key: str, ours: str, default: int) -> None:
        job.put(ours, math.ceil(job.whole(key, default) / batches), key)

    copy_steps("train.steps", "train.steps", 1000)
    copy_steps("save.save_every", "save.every", 1000)
    if job.flag("train.disable_sampling") or not _has_table(job, "sample"):
        job.put("sample.every", 0, "train.disable_sampling")
    else:
        copy_steps("sample.sample_every", "sample.every", 100)
    job.copy("train.batch_size", "train.batch_size", 1)
    job.copy("train.max_grad_norm", "train.clip_norm", 1.0)
    job.carry("training_seed", "train.seed", 0)
    job.copy("save.max_step_saves_to_keep", "save.keep", 5)
    if job.conversion.method != "full":
        shared.put_saved_dtype(job, "save.dtype", "float16")
    use_ema, decay = "train.ema_config.use_ema", "train.ema_config.ema_decay"
    if job.flag(use_ema):
        job.put("train.ema", job.number(decay, 0.999), use_ema, decay)
    if job.text("log_dir"):
        job.put("log.tensorboard", True, "log_dir")
    job.put("validation.pictures", 0, "train.validation_config")


def _put_noise(job: Section) -> None:
    job.carry("train.noise_offset", "noise.offset", 0.0)
    job.carry("train.min_snr_gamma", "noise.min_snr_gamma", 0.0)
    if job.text(key := "train.loss_type") == "mae":
        job.put("loss.function", "l1", key)
    elif job.text(key) == "pseudo_huber":
        job.put("loss.function", "smooth_l1", key, note="Impasto's is twice as large.")
        job.put("loss.huber_schedule", "constant", key)
        job.put("loss.huber_c", 0.01, key)
    if not job.conversion.is_unet:
        _put_flow(job)
    # These count places in a list of 1000 timesteps that begins with the noisiest.
    keys = "train.min_denoising_steps", "train.max_denoising_steps"
    if job.text("type") == "slider":  # There they count the steps that draw its pictures.
        job.mark("automatic", "Impasto draws a slider's pictures as it does samples:", *keys)
        return
    places = job.whole(keys[1], 999) + 1, job.whole(keys[0])
    low, high = (level_at(job.conversion, 1 - place / 1000) for place in places)
    put_range(job, (low, high), *keys, is_cut=True)


def _put_flow(job: Section) -> None:
    older = list(filter(job.flag, ("train.linear_timesteps", "train.linear_timesteps2")))
    kind = "weighted" if older else job.text("train.timestep_type", "sigmoid")
    keys = older or ["train.timestep_type"]
    if kind.endswith("shift") and (shift := _FIXED_SHIFTS.get(job.conversion.like)):
        job.put("noise.distribution", "uniform", *keys)
        job.put("noise.shift", shift, *keys)
    elif kind.endswith("shift"):
        job.put("noise.distribution", "uniform", *keys, note=shared.SHIFT_NOTE)
    elif kind in ("sigmoid", "linear", "weighted"):
        note = "Impasto weights all noise levels alike." if kind == "weighted" else ""
        distribution = "logit_normal" if kind == "sigmoid" else "uniform"
        job.put("noise.distribution", distribution, *keys, note=note)
        job.put("noise.shift", 1.0, *keys)
    else:
        job.mark("left_out", shared.NO_DISTRIBUTION, *keys)


def _add_data_set(job: Section, data: Section) -> None:
    key = "dataset_path" if data.text("dataset_path") else "folder_path"
    if not data.text(key):
        data.leave_all("left_out", "This data set names no folder.")
        return
    # ai-toolkit reads `replacements` only for other kinds of job.
    data.idle("folder_path", "replacements", *_UNDERSTOOD_IN_DATA.split())
    has_clips = data.whole("num_frames", 1) > 1 or data.flag("auto_frame_count")
    folder = folders.add_folder(data, key, f"{_PICTURES} {_CLIPS}" if has_clips else _PICTURES)
    data.carry("is_reg", "folder.regularisation", False)
    if folder.path.lower().endswith(".json"):
        folder.path = str(Path(folder.path).parent)
        folders.put_caption_list(data, key)
    repeats = max(1, data.whole("num_repeats", 1))
    if data.flag("flip_x"):  # ai-toolkit adds a mirrored copy of each picture.
        data.put("folder.repeats", 2 * repeats, "num_repeats", "flip_x")
    else:
        data.put("folder.repeats", repeats, "num_repeats")
    data.copy("flip_x", "folder.flip", False)
    folders.put_sizes(data, "resolution", as_list(data.get("resolution", 512)))
    folders.put_buckets(data, "buckets", True)
    data.copy("loss_multiplier", "folder.loss_weight", 1.0)
    _add_captions(job, data, folder)
    _add_masks_and_controls(data, folder)
    if family_spec(data.conversion.like).frame_step:
        _put_frames(data)


def _add_captions(job: Section, data: Section, folder: Folder) -> None:
    if not folder.is_regularisation:
        folders.put_text(data, "trigger_word", "trigger")
    data.put("folder.trigger_insertion", "word")
    folders.put_text(data, "default_caption", "default_caption")
    extension = "caption_type" if data.text("caption_type") else "caption_ext"
    folders.put_caption_extension(data, extension, "txt")
    is_shuffled = folders.put_shuffling(data, "shuffle_tokens")
    if is_shuffled and (data.conversion.value("data.trigger") or data.get("trigger_word")):
        data.differs("When tags are shuffled, an added trigger word moves with the first tag.")
    # ai-toolkit drops no tags from captions that it caches.
    is_cached = data.flag("cache_text_embeddings") or job.flag("train.cache_text_embeddings")
    if not is_cached and folders.put_tag_dropout(data, "token_dropout_rate"):
        data.put("folder.keep_tags", max(0, data.whole("keep_tokens")), "keep_tokens")
        if is_shuffled and data.whole("keep_tokens") > 0:
            data.differs("The tags that are never dropped are not shuffled either.", "keep_tokens")
    elif is_shuffled:
        data.put("folder.keep_tags", 0)
    if "keep_tags" in folder.options:
        data.put("folder.tag_separator", ",")
    data.copy("caption_dropout_rate", "folder.caption_dropout", 0.0)


def _add_masks_and_controls(data: Section, folder: Folder) -> None:
    if data.flag("alpha_mask"):
        data.put("folder.mask_source", "alpha", "alpha_mask")
    else:
        data.copy_path("mask_path", "folder.masks")
    if data.flag("alpha_mask") or "masks" in folder.options:
        data.copy("invert_mask", "folder.invert_masks", False)
        data.put("data.unmasked_weight", data.number("mask_min_value"), "mask_min_value")
    # As in ai-toolkit, the numbered keys win over control_path.
    data.idle("control_path")
    keys = list(filter(data.text, ("control_path_1", "control_path_2", "control_path_3")))
    if not keys:
        data, keys = data.spread("control_path")
    data.copy_paths(keys, "folder.before", "folder.references")


def _put_frames(data: Section) -> None:
    conversion, frames = data.conversion, data.whole("num_frames", 1)
    # Take the highest count of any dataset: pictures are trained beside clips whatever it is.
    if frames > conversion.value("data.frames", 0):
        conversion.choices["data.frames"] = Choice(frames, data.sources("num_frames"))
    if frames > 1 and data.flag("shrink_video_to_frames", True):
        reason = "Clips keep their speed: a part is trained, not the whole made shorter."
        data.differs(reason, "shrink_video_to_frames")
    elif frames > 1:
        data.copy("fps", "data.fps", 24.0)
    if conversion.like.endswith("ti2v-5b"):
        data.carry("do_i2v", "model.image_to_video", False)


def _put_samples(common: Section) -> None:
    conversion = common.conversion
    tables = map(_sample_table, common.take("samples") or common.take("prompts"))
    samples = list(numbered(conversion, "sample.prompts", tables, common))
    if conversion.method == "slider":
        samples = put_strengths(samples)
    common.idle("num_frames", "fps")
    frames = "num_frames" if family_spec(conversion.like).frame_step else ""
    put_samples(samples, "sample_steps", "guidance_scale", frames)
    for sample in samples:
        first = "ctrl_img_1" if sample.text("ctrl_img_1") else "ctrl_img"
        put_pictures(sample, [first, "ctrl_img_2", "ctrl_img_3"])


def _sample_table(entry: Any) -> Any:
    table = {"prompt": entry} if isinstance(entry, str) else entry
    if isinstance(table, dict) and isinstance(table.get("prompt"), str):
        # Options in a prompt win over the keys beside it.
        return table | shared.prompt_line(table["prompt"], "--", _PROMPT_OPTIONS)
    return table
