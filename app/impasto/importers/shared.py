"""What the trainers have in common, under different names."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from impasto.importers.conversion import Conversion
from impasto.importers.files import find, tidy_path
from impasto.importers.section import Section
from impasto.settings.values import is_hub_id
from impasto_system.errors import Refused

# Names without case, underscores or packages: ours for each, then the nearest to some others.
_OPTIMIZERS = {
    "adamw": "adamw",
    "adamw8bit": "adamw8bit",
    "adamw8": "adamw8bit",
    "adafactor": "adafactor",
    "lion": "lion",
    "prodigy": "prodigy",
    "adamwschedulefree": "schedule_free",
    "schedulefreeadamw": "schedule_free",
}
_NEAREST = {
    "prodigy|dadapt": "prodigy",
    "lion": "lion",
    "adam.*schedulefree": "schedule_free",
    "^(paged)?adamw?8": "adamw8bit",
    "^(paged)?adamw?(32bit|adv)?$": "adamw",
}
_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine_restarts",
    "polynomial": "polynomial",
}
_NO_MODEL = (
    "Not found on this machine. Correct the path, or add its folder to your model library and "
    "import again."
)
_RATES = ("train.learning_rate", "train.text_learning_rate")


def cannot_train(conversion: Conversion, what: str) -> Refused:
    return Refused(
        f"{conversion.file.name} is for {what}, which Impasto does not train.",
        "Its models and methods are in docs/support.md and docs/training.md.",
    )


def put_model(section: Section, key: str, default: str = "") -> str:
    """Returns the model's name, or its path."""
    written = section.text(key, default)
    is_on_hub = is_hub_id(written) and not find(written, section.conversion.file)
    if source := written if is_on_hub else _model_path(section, key):
        section.put("model.source", source, key)
    return source


def put_parts(section: Section, vaes: Sequence[str], encoders: Sequence[str] = ()) -> None:
    """Files that replace the model's own VAE and text encoders."""
    section.idle(*vaes, *encoders)
    path = partial(_model_path, section, advice="Or remove it, and Impasto finds or downloads one.")
    for key in filter(section.text, vaes):
        section.put("model.vae", path(key), key)
    if named := list(filter(section.text, encoders)):
        section.put("model.text_encoders", [path(key) for key in named], *named)


def _model_path(section: Section, key: str, advice: str = "") -> str:
    """A file that lay elsewhere on another machine may be in the library."""
    written, here = section.text(key), section.conversion.here
    if not written or find(written, section.conversion.file):
        return section.path(key)
    if own := here and here.model_file(Path(tidy_path(written)).name):
        section.mark("changed", "It is not at that path. Your library has one of that name.", key)
        return str(own)
    section.mark("attention", f"{_NO_MODEL} {advice}".strip(), key)
    return tidy_path(written)


def put_optimizer(section: Section, key: str, default: str, arguments: Section) -> None:
    """After the learning rates, which may mean nothing with the optimizer that we have."""
    conversion, written = section.conversion, section.text(key, default)
    name = written.rpartition(".")[2].lower().replace("_", "")
    nearest = (ours for pattern, ours in _NEAREST.items() if re.search(pattern, name))
    ours = _OPTIMIZERS.get(name) or next(nearest, None)
    if ours is None:
        section.mark("attention", "Impasto lacks this optimizer, and uses its usual one.", key)
        arguments.leave_all("left_out", f"It belongs to {written}.")
        forget_rates(conversion, f"It was tuned for {written}.")
        return
    note = "" if name in _OPTIMIZERS else "The nearest optimizer that Impasto has."
    section.put("train.optimizer", ours, key, note=note)
    decays = "adamw" in name and ours != "schedule_free"
    decay = arguments.number("weight_decay", 0.01 if decays else 0.0)
    arguments.put("train.weight_decay", decay, "weight_decay")
    if ours != "adafactor":
        _put_betas(arguments, 0.99 if ours == "lion" else 0.999)
    if ours == "prodigy" and (factor := arguments.number("d_coef", 1)) != 1:
        for rate in (conversion.choices[each] for each in _RATES if conversion.value(each)):
            rate.value *= factor
            rate.sources += arguments.choice(factor, "d_coef").sources
            rate.note = "Impasto has one factor for the rate and d_coef: their product."
    if ours == "adafactor" and arguments.flag("relative_step"):
        arguments.mark("left_out", "Impasto's Adafactor takes a learning rate.", "relative_step")
        forget_rates(conversion, "Adafactor's relative_step took its place.")


def forget_rates(conversion: Conversion, why: str) -> None:
    conversion.withdraw("train.learning_rate", f"{why} Impasto chooses a rate.")
    conversion.withdraw("train.text_learning_rate", f"{why} Set train.text_learning_rate anew.")


def _put_betas(arguments: Section, second: float) -> None:
    pair = re.findall(r"[\d.]+(?:e-?\d+)?", str(arguments.get("betas", "")))
    for key, place, default in (("beta1", 0, 0.9), ("beta2", 1, second)):
        if len(pair) >= 2:
            beta = arguments.as_kind("betas", pair[place], "a number")
            arguments.put(f"train.{key}", beta, "betas")
        elif arguments.get(key) is not None or key == "beta2":
            arguments.put(f"train.{key}", arguments.number(key, default), key)


def put_schedule(section: Section, key: str, name: str, note: str = "") -> str:
    if name not in _SCHEDULES:
        name = "cosine" if "cosine" in name else "constant"
        note = "The nearest schedule that Impasto has."
    section.put("train.schedule", _SCHEDULES[name], key, note=note)
    return _SCHEDULES[name]


def put_saved_type(section: Section, key: str, default: str = "") -> None:
    if name := section.text(key, default).lower().replace("_", ""):
        is_wide = name in ("float", "fp32", "float32")
        note = "" if is_wide or name in ("fp16", "float16") else "Impasto exports fp16 or fp32."
        section.put("save.dtype", "fp32" if is_wide else "fp16", key, note=note)


def gpu_numbers(section: Section, key: str) -> list[int]:
    """From a text like 0,1. There are none where it is empty or says `all`."""
    words = re.findall(r"[^][,\s]+", str(section.get(key, "")).removesuffix("all"))
    return list(dict.fromkeys(section.as_kind(key, word, "a whole number") for word in words))


def put_gpus(section: Section, named: list[int], *keys: str) -> None:
    """For a config that asks for several. If it names none, it takes all."""
    here = section.conversion.here.gpus() if section.conversion.here else []
    gpus = named or here
    if len(gpus) > 1:
        note = "The numbers are now those of `impasto doctor`. The batch size is still for each."
        section.put("device.gpus", gpus, *keys, note=note)
    if len(here) < 2:
        advice = "Use one (--gpus 0), and raise train.accumulation to keep the whole batch."
        section.mark("attention", f"This machine cannot join several GPUs. {advice}", keys[0])
    elif not set(gpus) <= set(here):
        numbers = ",".join(map(str, here))
        section.mark("attention", f"This machine's GPUs are others: use --gpus {numbers}.", keys[0])


def put_start(section: Section, key: str) -> None:
    if path := section.path(key):
        section.put("adapter.start", path, key)


def file_stem(written: str) -> str:
    return Path(tidy_path(written)).name.removesuffix(".safetensors").removesuffix(".ckpt")
