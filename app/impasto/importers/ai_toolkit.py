"""ai-toolkit: a YAML job, or the same as JSON from its web page."""

import json
from typing import Any

from impasto.importers import shared
from impasto.importers.ai_toolkit_data import add_data_set, inner_table, put_sampling
from impasto.importers.conversion import Conversion, LayerFilter, LayerName
from impasto.importers.folders import has_regularisation
from impasto.importers.section import Section
from impasto.settings.schema import MAX_RANK
from impasto.settings.values import listed

_ARCHITECTURES = {
    "sd1": "sd15",
    "sd15": "sd15",
    "sdxl": "sdxl",
    "sd3": "sd35-large",
    "flux": "flux1-dev",
    "chroma": "chroma1-hd",
    "flux2_klein_4b": "flux2-klein-4b",
    "flux2_klein_9b": "flux2-klein-9b",
    "zimage": "z-image",
    "qwen_image": "qwen-image",
    "qwen_image_edit": "qwen-image-edit",
    "krea2": "krea2",
    "anima": "anima",
    "wan21": "wan2.1-t2v-14b",
    "wan21_i2v": "wan2.1-i2v-14b-480p",
    "wan22_14b": "wan2.2-t2v-a14b",
    "wan22_14b_i2v": "wan2.2-i2v-a14b",
    "wan22_5b": "wan2.2-ti2v-5b",
}
# Older files have one of these in place of `arch`.
_FLAGS = {"is_xl": "sdxl", "is_v3": "sd3", "is_flux": "flux", "is_v2": "sd2"} | {
    f"is_{name}": name for name in ("pixart", "pixart_sigma", "auraflow", "lumina2", "ssd", "vega")
}
_TRAINERS = ("sd_trainer", "diffusion_trainer", "ui_trainer", "textual_inversion_trainer")
_ADAPTERS = {"lora": "lora", "locon": "lora", "dora": "dora", "lokr": "lokr"}
# Its classes for these models have the publishers' names for layers, not those of diffusers.
_ORIGINAL_NAMES = ("chroma", "flux2", "krea2")
# Wan 2.2 A14B's experts, with their names in a model that holds both.
_EXPERTS = {"high_noise": "transformer_1", "low_noise": "transformer_2"}


def convert(conversion: Conversion, document: dict[str, Any]) -> None:
    # With no name it stays, so that data/[name] does not become all of data.
    name = json.dumps(Section(conversion, document).text("config.name") or "[name]")[1:-1]
    document = json.loads(json.dumps(document).replace("[name]", name))
    top = Section(conversion, document)
    first, *others = top.take("config.process") or [{}]
    job = Section(conversion, first)
    if job.text("type") not in _TRAINERS:
        raise shared.cannot_train(conversion, f"the job {top.text('job')}/{job.text('type')}")
    for number, other in enumerate(others, start=2):
        Section(conversion, other, f"process[{number}].").leave_all(
            "attention", "A run is one job."
        )
    top.carry("config.name", "save.name", "")
    job.idle("job", "type")
    _put_model(job)
    _put_method(job)
    _put_optimizer(job, first)
    _put_training(job)
    _put_noise(job)
    for number, table in enumerate(job.take("datasets"), start=1):
        add_data_set(Section(conversion, table, f"datasets[{number}]."))
    _put_prior(job)
    put_sampling(job, first)


def _put_model(job: Section) -> None:
    conversion = job.conversion
    flags = [f"model.{flag}" for flag in _FLAGS if job.flag(f"model.{flag}")]
    older = _FLAGS[flags[0].removeprefix("model.")] if flags else "sd1"
    architecture = job.text("model.arch", older).partition(":")[0]
    if architecture not in _ARCHITECTURES:
        raise shared.cannot_train(conversion, f"the architecture {architecture}")
    if job.text("model.assistant_lora_path"):
        raise shared.cannot_train(conversion, "a distilled model with a training adapter")
    source = shared.put_model(job, "model.name_or_path")
    if source.lower().startswith("ostris/flex"):
        raise shared.cannot_train(conversion, "Flex")
    conversion.like = conversion.identify(source) or _ARCHITECTURES[architecture]
    job.mark("carried", "It tells the model's family.", *(flags or ["model.arch"]))
    job.idle("model.arch")
    shared.put_parts(job, ["model.vae_path"], ["model.te_name_or_path"])
    if job.flag("model.is_v_pred"):
        job.put("model.prediction", "v", "model.is_v_pred")


def _is_unet(job: Section) -> bool:
    return job.conversion.like in ("sd15", "sdxl")


def _has_table(job: Section, table: str) -> bool:
    return any(name.startswith(f"{table}.") for name in job.conversion.given)


def _put_method(job: Section) -> None:
    if _has_table(job, "adapter"):
        raise shared.cannot_train(job.conversion, f"a {job.text('adapter.type', 'T2I')} adapter")
    if _has_table(job, "network"):
        _put_adapter(job)
    elif _has_table(job, "embedding"):
        job.put("train.method", "embedding", "embedding.trigger")
        job.carry("embedding.trigger", "data.trigger", "custom_embedding")
        job.carry("embedding.tokens", "embedding.tokens", 4)
        job.carry("embedding.init_words", "embedding.start", "*")
    else:
        job.put("train.method", "full", "network")
    if job.conversion.value("train.method") != "embedding" and not job.flag(
        "train.train_unet", True
    ):
        raise shared.cannot_train(job.conversion, "the text encoder alone")
    job.idle("train.train_unet")
    job.carry("trigger_word", "data.trigger", "")


def _put_adapter(job: Section) -> None:
    kind = job.text("network.type", "lora").lower()
    if kind not in _ADAPTERS:
        raise shared.cannot_train(job.conversion, f"an adapter of the kind {kind}")
    job.put("train.method", _ADAPTERS[kind], "network.type")
    alpha = "network.linear_alpha" if job.number("network.linear_alpha") else "network.alpha"
    job.idle(
        "network.linear", "network.alpha", alpha, "network.lokr_full_rank", "network.lokr_factor"
    )
    if kind == "lokr" and job.flag("network.lokr_full_rank", True):
        # More than any layer can use, so that its factors stay whole.
        job.put("adapter.rank", MAX_RANK, "network.lokr_full_rank")
    else:
        job.carry(
            "network.rank" if job.whole("network.rank") else "network.linear", "adapter.rank", 4
        )
        # With transformers it ignores alpha and uses the rank, as Impasto does unless told.
        if _is_unet(job):
            job.carry(alpha, "adapter.alpha", 1.0)
    if kind == "lokr" and job.whole("network.lokr_factor", -1) > 0:
        job.carry("network.lokr_factor", "adapter.factor", -1)
    _put_layers(job)
    shared.put_start(job, "network.pretrained_lora_path")


def _put_layers(job: Section) -> None:
    keys = [f"network.network_kwargs.{name}_if_contains" for name in ("only", "ignore")]
    only, ignored = ([str(word) for word in listed(job.get(key, []))] for key in keys)
    start = "lora_unet." if _is_unet(job) else "lora_transformer."
    starts = [f"{start}{inner}" for inner in _put_experts(job, only, ignored)]
    kinds = ["", "modulation", *["convolution"] * bool(job.whole("network.conv"))]
    is_whole = not _is_unet(job) and not job.flag("network.transformer_only", True)
    uses_original = job.conversion.like.startswith(_ORIGINAL_NAMES)

    def is_chosen(name: str) -> bool:
        spellings = name, name.replace(".", "_" if _is_unet(job) else "$$")
        is_named = any(word in spelling for word in only for spelling in spellings)
        return (is_named or not only) and not any(word in name for word in ignored)

    def is_adapted(layer: LayerName) -> bool:
        name = layer.original if uses_original else layer.diffusers
        return (is_whole or layer.kind in kinds) and any(is_chosen(s + name) for s in starts)

    job.idle("network.transformer_only")
    sources = [name for key in filter(job.get, keys) for name in job.choice(None, key).sources]
    job.conversion.layers = LayerFilter(is_adapted, sources)


def _put_experts(job: Section, only: list[str], ignored: list[str]) -> list[str]:
    """Returns how the names of the layers that may be trained begin."""
    keys = {expert: f"model.model_kwargs.train_{expert}" for expert in _EXPERTS}
    job.idle(*keys.values())
    if not job.conversion.like.endswith("a14b"):
        return [""]
    experts = [expert for expert, key in keys.items() if job.flag(key, True)]
    if not experts:
        raise shared.cannot_train(job.conversion, "Wan 2.2 with neither of its experts")
    if len(experts) == 1:
        job.put("model.expert", experts[0], *keys.values())
        return [""]
    # With both on, a layer filter can still leave one out.
    for expert, other in (experts, experts[::-1]):
        whole = f"transformer.{_EXPERTS[other]}.blocks."
        is_named_alone = only and all(_EXPERTS[expert] in word for word in only)
        if is_named_alone or any(_EXPERTS[other] in word and word in whole for word in ignored):
            name = "only" if is_named_alone else "ignore"
            job.put("model.expert", expert, f"network.network_kwargs.{name}_if_contains")
            return [f"{_EXPERTS[expert]}."]
    if any(name in word for name in _EXPERTS.values() for word in (*only, *ignored)):
        job.differs("Both experts get an adapter on every layer that is chosen for either.")
    return [f"{name}." for name in _EXPERTS.values()]


def _put_optimizer(job: Section, table: dict[str, Any]) -> None:
    is_embedding = job.conversion.value("train.method") == "embedding"
    rates = {"train.learning_rate": "train.embedding_lr" if is_embedding else "train.unet_lr"}
    if job.flag("train.train_text_encoder"):
        rates["train.text_learning_rate"] = "train.text_encoder_lr"
    job.idle("train.lr", "train.text_encoder_lr", "train.train_text_encoder")
    finds_its_rate = job.text("train.optimizer").lower().startswith(("prodigy", "dadapt"))
    for ours, key in rates.items():
        key = key if job.number(key) else "train.lr"
        rate = job.number(key, 1e-6)
        # For these optimizers, it takes a small rate for a mistake.
        job.put(ours, 1.0 if finds_its_rate and rate < 0.1 else rate, key)
    arguments = inner_table(job, table, "train", "optimizer_params")
    shared.put_optimizer(job, "train.optimizer", "adamw", arguments)
    name, note = job.text("train.lr_scheduler", "constant"), ""
    if name == "linear":
        name, note = "constant", "Its linear schedule rises from a third of the rate."
    # Its one cycle lasts the whole run.
    shared.put_schedule(job, "train.lr_scheduler", name.removesuffix("_with_restarts"), note)
    key = "train.lr_scheduler_params.num_warmup_steps"
    job.put("train.warmup_steps", job.whole(key, 1000 * (name == "constant_with_warmup")), key)


def _put_training(job: Section) -> None:
    # With this older key its steps count batches, and ours count updates.
    older = max(1, job.whole("train.gradient_accumulation_steps", 1))
    keys = "train.gradient_accumulation", "train.gradient_accumulation_steps"
    job.put("train.accumulation", job.whole(keys[0], 1) * older, *keys)
    intervals = [("train.steps", "train.steps", 1000), ("save.save_every", "save.every", 1000)]
    if job.flag("train.disable_sampling") or not _has_table(job, "sample"):
        job.put("sample.every", 0, "train.disable_sampling")
        job.idle("sample.sample_every")
    else:
        intervals.append(("sample.sample_every", "sample.every", 100))
    for key, ours, default in intervals:
        job.put(ours, -(-job.whole(key, default) // older), key)
    job.carry("train.batch_size", "train.batch_size", 1)
    job.carry("train.max_grad_norm", "train.clip_norm", 1.0)
    job.carry("training_seed", "train.seed", 0)
    job.carry("save.max_step_saves_to_keep", "save.keep", 5)
    if job.conversion.value("train.method") != "full":
        shared.put_saved_type(job, "save.dtype", "float16")
    keys = "train.ema_config.use_ema", "train.ema_config.ema_decay"
    job.idle(*keys)
    if job.flag(keys[0]):
        job.put("train.ema", job.number(keys[1], 0.999), *keys)
    if job.text("log_dir"):
        job.put("log.tensorboard", True, "log_dir")
    job.put("validation.pictures", 0, "train.validation_config")


def _put_noise(job: Section) -> None:
    job.carry("train.noise_offset", "noise.offset", 0.0)
    job.carry("train.min_snr_gamma", "noise.min_snr_gamma", 0.0)
    key = "train.timestep_type"
    job.idle(key)
    if _is_unet(job):
        return
    older = [k for k in ("train.linear_timesteps", "train.linear_timesteps2") if job.flag(k)]
    kind, keys = ("weighted", older) if older else (job.text(key, "sigmoid"), [key])
    if kind.endswith("shift"):
        note = "The shift follows the picture's size, where the model's scheduler does so."
        job.put("noise.distribution", "uniform", *keys, note=note)
    elif kind in ("sigmoid", "linear", "weighted"):
        note = "Impasto weights all noise levels alike." * (kind == "weighted")
        drawn = "logit_normal" if kind == "sigmoid" else "uniform"
        job.put("noise.distribution", drawn, *keys, note=note)
        job.put("noise.shift", 1.0, *keys)
    else:
        job.mark("left_out", "Impasto lacks it, and uses the model's usual one.", key)


def _put_prior(job: Section) -> None:
    key = "train.diff_output_preservation"
    job.idle("train.reg_weight", f"{key}_multiplier", f"{key}_class")
    if job.flag(key):
        job.put("prior.target", "model", key)
        job.carry(f"{key}_class", "prior.subject", "")
        job.carry(f"{key}_multiplier", "prior.weight", 1.0)
    elif has_regularisation(job.conversion):
        job.carry("train.reg_weight", "prior.weight", 1.0)
