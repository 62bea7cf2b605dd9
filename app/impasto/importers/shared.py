"""Conversions that all the importers share: optimizers, schedules, GPUs and sample prompts."""

import re
from pathlib import Path
from typing import Any

from impasto.importers.conversion import Fate
from impasto.importers.files import tidy_path
from impasto.importers.section import Section
from impasto.runs.processes.ranks import usable_gpus

# Other trainers' optimizers, as patterns for the lower-case name without underscores or package,
# each with ours. The second table has the nearest substitutes for those that Impasto lacks.
_OPTIMIZERS = {
    # Paging only moves the optimizer's state.
    "(paged)?adamw(32bit)?": "adamw",
    "(paged)?adamw8(bit)?": "adamw8bit",
    "adafactor": "adafactor",
    "came": "came",
    "lion": "lion",
    "prodigy": "prodigy",
    "adamwschedulefree|schedulefreeadamw": "schedule_free",
}
_NEAREST = {
    "prodigy|dadapt": "prodigy",
    "^came": "came",
    "lion": "lion",
    "adam.*schedulefree": "schedule_free",
    "^(paged)?adamw?8": "adamw8bit",
    "^(paged)?adamw?(32bit|adv)?$": "adamw",
}
_CAME_BETA3 = 0.9999
_PRODIGY_D0 = 1e-5
_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine_restarts",
    "polynomial": "polynomial",
}
# Patterns for the values of prompt options such as --l 7.5. Unlisted options take integers.
_PROMPT_VALUES = {
    **dict.fromkeys(("scale", "cfg_scale", "guidance_scale"), r"\d*\.?\d+"),
    **dict.fromkeys(("negative_prompt", "sample_sampler", "network_multiplier", "ctrl_img"), ".+"),
    **dict.fromkeys(("image_path", "control_image_path"), ".+"),
}
_PROMPT_OPTIONS = {
    "w": "width",
    "h": "height",
    "d": "seed",
    "s": "sample_steps",
    "n": "negative_prompt",
}
SHIFT_NOTE = "The shift follows the picture's size, where the model's scheduler does so."
NO_DISTRIBUTION = "Impasto lacks it, and uses the model's usual one."
NO_TOKEN_TABLES = "Their tables of tokens and positions stay as they are."
OWN_VALIDATION = "Impasto measures validation loss on its own pictures."


def put_optimizer(section: Section, key: str, default: str, arguments: Section) -> None:
    """Choose the optimizer. Set the learning rates first, since this may drop or scale them."""
    conversion, written = section.conversion, section.text(key, default)
    name = written.rpartition(".")[2].lower().replace("_", "")
    same = [ours for pattern, ours in _OPTIMIZERS.items() if re.fullmatch(pattern, name)]
    nearest = [ours for pattern, ours in _NEAREST.items() if re.search(pattern, name)]
    if (ours := next(iter(same or nearest), None)) is None:
        section.mark("attention", "Impasto lacks this optimizer, and uses its usual one.", key)
        arguments.leave_all("left_out", f"It belongs to {written}.")
        conversion.withdraw_rates(f"It was tuned for {written}.")
        return
    note = "" if same else "The nearest optimizer that Impasto has."
    section.put("train.optimizer", ours, key, note=note)
    decays = "adamw" in name and ours != "schedule_free"
    arguments.copy("weight_decay", "train.weight_decay", 0.01 if decays else 0.0)
    if ours != "adafactor":
        _put_betas(arguments, ours)
    elif arguments.flag("relative_step"):
        arguments.mark("left_out", "Impasto's Adafactor takes a learning rate.", "relative_step")
        conversion.withdraw_rates("Adafactor's relative_step took its place.")
    if ours == "prodigy":
        _check_prodigy(arguments)
    if ours == "prodigy" and (factor := arguments.number("d_coef", 1)) != 1:
        for rate in filter(conversion.value, ("train.learning_rate", "train.text_learning_rate")):
            note = "Impasto has one factor for the rate and d_coef: their product."
            conversion.change(rate, conversion.value(rate) * factor, note)
            conversion.choices[rate].sources += arguments.sources("d_coef")


def _check_prodigy(arguments: Section) -> None:
    """Compare Prodigy's switches with how Impasto's always works."""
    for key in ("use_bias_correction", "safeguard_warmup"):
        is_on = arguments.flag(key)
        arguments.mark("carried" if is_on else "changed", "Impasto's Prodigy always has it.", key)
    if first := arguments.number("d0"):
        fate: Fate = "carried" if first == _PRODIGY_D0 else "left_out"
        arguments.mark(fate, f"Impasto's Prodigy starts at {_PRODIGY_D0}.", "d0")


def _put_betas(arguments: Section, optimizer: str) -> None:
    betas = re.findall(r"[\d.]+(?:e-?\d+)?", str(arguments.get("betas", "")))
    if len(betas) >= 2:
        first, second, *others = (arguments.parse("betas", beta, float) for beta in betas)
        is_whole = not others or (optimizer == "came" and others == [_CAME_BETA3])
        arguments.put("train.beta1", first, "betas")
        note = "" if is_whole else "Only the first two are used."
        arguments.put("train.beta2", second, "betas", note=note)
        return
    if arguments.get("beta1") is not None:
        arguments.copy("beta1", "train.beta1", 0.9)
    arguments.copy("beta2", "train.beta2", 0.99 if optimizer == "lion" else 0.999)


def put_schedule(section: Section, key: str, name: str, note: str = "") -> str:
    """Choose the learning rate's schedule, and return our name for it."""
    if name not in _SCHEDULES:
        name = "cosine" if "cosine" in name else "constant"
        note = "The nearest schedule that Impasto has."
    section.put("train.schedule", _SCHEDULES[name], key, note=note)
    return _SCHEDULES[name]


def put_lokr_factor(section: Section, key: str) -> None:
    section.idle(key)
    if section.conversion.method == "lokr" and section.whole(key, -1) > 0:
        section.copy(key, "adapter.factor", -1)


def put_saved_dtype(section: Section, key: str, default: str = "") -> None:
    if name := section.text(key, default).lower().replace("_", ""):
        is_fp32 = name in ("float", "fp32", "float32")
        note = "" if is_fp32 or name in ("fp16", "float16") else "Impasto exports fp16 or fp32."
        section.put("save.dtype", "fp32" if is_fp32 else "fp16", key, note=note)


def gpu_numbers(section: Section, key: str) -> list[int]:
    """Parse GPU numbers like "0,1". Return [] for an empty value or `all`."""
    words = re.findall(r"[^][,\s]+", str(section.get(key, "")).removesuffix("all"))
    return list(dict.fromkeys(section.parse(key, word, int) for word in words))


def put_gpus(section: Section, named: list[int], *keys: str) -> None:
    """Choose the GPUs of a config whose multi_gpu is on. If it names none, it takes all."""
    usable = usable_gpus()
    groups = ([each.number for each in usable if each.group == gpu.group] for gpu in usable)
    here = max(groups, key=len, default=[])
    if len(gpus := named or here) > 1:
        note = "The numbers are now Impasto's own for the GPUs. The batch size is still for each."
        section.put("device.gpus", gpus, "multi_gpu", *keys, note=note)
    if len(here) < 2:
        advice = "Remove device.gpus, and raise train.accumulation to keep the whole batch."
        section.mark("attention", f"This machine cannot join several GPUs. {advice}", "multi_gpu")
    elif not set(gpus) <= set(here):
        reason = f"This machine's GPUs are others: set device.gpus to {here}."
        section.mark("attention", reason, "multi_gpu")


def prompt_line(line: str, dashes: str, options: dict[str, str]) -> dict[str, Any]:
    """Parse `a fox --w 512` into a table. An unrecognised option keeps its dashes in its key."""
    prompt, *rest = line.replace("\N{NO-BREAK SPACE}", " ").split(dashes)
    table: dict[str, Any] = {"prompt": prompt}
    for option, _, value in (each.strip().partition(" ") for each in rest):
        key = (_PROMPT_OPTIONS | options).get(option.lower())
        if key and (read := re.match(_PROMPT_VALUES.get(key, r"\d+"), value.strip())):
            # musubi-tuner's --ci is given once for each picture.
            table[key] = [*table.get(key, []), read[0]] if key == "control_image_path" else read[0]
        else:
            table[f"--{option}"] = value
    return table


def file_stem(written: str) -> str:
    return Path(tidy_path(written)).name.removesuffix(".safetensors").removesuffix(".ckpt")
