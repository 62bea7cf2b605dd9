"""What the trainers have in common, under different names."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from impasto.settings.importers.conversion import Choice, Conversion, Folder
from impasto.settings.importers.files import find, tidy_path
from impasto.settings.importers.section import Section
from impasto.settings.model import EXTENSION
from impasto_common.errors import Refused

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.ckpt)(?<!\.gguf)", re.ASCII)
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
_SAMPLE_KEYS = ("width", "height", "steps", "guidance", "seed", "frames")
_RATES = ("train.learning_rate", "train.text_learning_rate")


def cannot_train(conversion: Conversion, what: str) -> Refused:
    return Refused(
        f"{conversion.file.name} is for {what}, which Impasto does not train.",
        "Its models and methods are in docs/support.md and docs/training.md.",
    )


def put_model(section: Section, key: str, default: str = "") -> str:
    """Returns the model's name, or its path."""
    written = section.text(key, default)
    is_hub_id = _HUB_ID.fullmatch(written) and not find(written, section.conversion.file)
    if source := written if is_hub_id else section.path(key):
        section.put("model.source", source, key)
    return source


def put_parts(section: Section, vaes: Sequence[str], encoders: Sequence[str] = ()) -> None:
    """Files that replace the model's own VAE and text encoders."""
    section.idle(*vaes, *encoders)
    for key in filter(section.text, vaes):
        section.put("model.vae", section.path(key), key)
    if named := list(filter(section.text, encoders)):
        section.put("model.text_encoders", [section.path(key) for key in named], *named)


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


def put_start(section: Section, key: str) -> None:
    if path := section.path(key):
        section.put("adapter.start", path, key)


def put_tag_shuffling(section: Section, key: str, kept: str, default_kept: int) -> None:
    section.put("data.shuffle_tags", section.flag(key), key)
    section.idle(kept)
    if section.flag(key):
        section.put("data.keep_tags", section.whole(kept, default_kept), kept)


def add_caption_extension(folder: Folder, section: Section, key: str, default: str) -> None:
    written = (section.text(key, default) or default).lower()
    extension = "." + written.lstrip(".")
    if extension == ".txt":
        section.mark("carried", "Impasto reads these by itself.", key)
    elif extension == ".json" or not re.fullmatch(EXTENSION, extension):
        advice = "Impasto cannot read these captions. Put each in a .txt named like its picture."
        section.mark("attention", advice, key)
    else:
        folder.options["caption_extension"] = section.choice(extension, key)


def add_folder(section: Section, key: str, is_regularisation: Choice) -> Folder:
    folder = Folder(section.path(key), section.choice(None, key).sources[0])
    if is_regularisation.value:
        folder.options["regularisation"] = is_regularisation
    section.conversion.folders.append(folder)
    return folder


def add_path_option(folder: Folder, option: str, section: Section, key: str) -> None:
    if path := section.path(key):
        folder.options[option] = section.choice(path, key)


def has_regularisation(conversion: Conversion) -> bool:
    return any("regularisation" in folder.options for folder in conversion.folders)


def add_sizes(section: Section, key: str, folder: str, shapes: Sequence[object]) -> None:
    """Each shape is a side, or a width and a height. Buckets have the area of its square."""
    sides, note = set(), ""
    for shape in shapes:
        parts = shape if isinstance(shape, list) else re.split("[,x]", str(shape))
        numbers = [abs(section.as_kind(key, part, "a whole number")) for part in parts or [""]]
        sides.add(round(math.sqrt(numbers[0] * numbers[-1])))
        note = note or "A square of the same area." * (numbers[0] != numbers[-1])
    choice = section.choice(sides, key, note=note)
    known = section.conversion.sizes.setdefault(folder, choice)
    known.value |= sides
    known.sources = list(dict.fromkeys(known.sources + choice.sources))


def settle_sizes(conversion: Conversion) -> None:
    if not (sizes := list(conversion.sizes.values())):
        return
    sources = list(dict.fromkeys(name for each in sizes for name in each.sources))
    highest, *lower = sorted({side for each in sizes for side in each.value}, reverse=True)
    note = max(each.note for each in sizes)
    if any(each.value != sizes[0].value for each in sizes):
        lower, note = [], "All folders are trained alike, so the highest is taken."
    conversion.choose("data.resolution", Choice(highest, sources, note))
    if lower:
        conversion.choose("data.extra_resolutions", Choice(lower, sources))


def put_samples(samples: Sequence[Section], names: Mapping[str, str]) -> None:
    """`names` has the trainer's key for each of ours in the `sample` table that it spells anew."""
    prompts = [each.choice(_one_line(each.text("prompt")), "prompt") for each in samples]
    if prompts:
        sources = [name for prompt in prompts for name in prompt.sources]
        choice = Choice([prompt.value for prompt in prompts], sources)
        samples[0].conversion.choose("sample.prompts", choice)
    for sample in samples:
        for ours, key in ((ours, names.get(ours, ours)) for ours in _SAMPLE_KEYS):
            if sample.get(key) is not None:
                value = sample.number(key) if ours == "guidance" else sample.whole(key)
                sample.put(f"sample.{ours}", value, key)


def _one_line(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


def prompt_line(line: str) -> dict[str, str]:
    """sd-scripts' form, which ai-toolkit takes too: a prompt, then options such as --w 512."""
    keys = {"w": "width", "h": "height", "d": "seed", "s": "sample_steps", "n": "negative_prompt"}
    keys |= {"l": "scale", "g": "guidance_scale", "cfg": "guidance_scale", "steps": "sample_steps"}
    prompt, *options = line.split(" --")
    pairs = (option.strip().partition(" ") for option in options)
    return {"prompt": prompt} | {keys.get(key.lower(), key): value for key, _, value in pairs}


def file_stem(written: str) -> str:
    return Path(tidy_path(written)).name.removesuffix(".safetensors").removesuffix(".ckpt")
