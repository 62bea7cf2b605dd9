"""Sample prompts, and the options that trainers read off their ends."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from impasto.importers.conversion import Choice
from impasto.importers.section import Section

_SAMPLE_KEYS = ("width", "height", "steps", "guidance", "seed", "frames")
_WHOLE, _NUMBER, _TEXT = r"\d+", r"\d*\.?\d+", ".+"
# For each flag: the key that it stands for, and what is read of its value.
_FLAGS = {
    "w": ("width", _WHOLE),
    "h": ("height", _WHOLE),
    "d": ("seed", _WHOLE),
    "s": ("sample_steps", _WHOLE),
    "n": ("negative_prompt", _TEXT),
}
KOHYA_FLAGS = _FLAGS | {
    "l": ("scale", _NUMBER),
    "g": ("guidance_scale", _NUMBER),
    "ss": ("sample_sampler", _TEXT),
}
TOOLKIT_FLAGS = _FLAGS | {
    "seed": _FLAGS["d"],
    "steps": _FLAGS["s"],
    "l": ("guidance_scale", _NUMBER),
    "cfg": ("guidance_scale", _NUMBER),
    "frames": ("num_frames", _WHOLE),
    "num_frames": ("num_frames", _WHOLE),
    "m": ("network_multiplier", _TEXT),
    "fps": ("fps", _WHOLE),
    "ctrl_img": ("ctrl_img", _TEXT),
}


def prompt_line(line: str, mark: str, flags: Mapping[str, tuple[str, str]]) -> dict[str, str]:
    """Reads `a fox --w 512`. An option that the trainer passes over keeps its dashes."""
    prompt, *options = line.replace("\N{NO-BREAK SPACE}", " ").split(mark)
    table = {"prompt": prompt}
    for flag, _, value in (option.strip().partition(" ") for option in options):
        key, form = flags.get(flag.lower(), ("", ""))
        if key and (read := re.match(form, value.strip())):
            table[key] = read[0]
        else:
            table[f"--{flag}"] = value
    return table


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
