"""Reads the options that kohya's sample prompts carry: `a fox --n blurry --w 768 --d 7`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from impasto.settings.overrides import BadSetting, build_settings
from impasto.settings.schema import Settings

KEY = "sample.prompts"
# The sample setting that each option overrides.
_SETTINGS = {"w": "width", "h": "height", "d": "seed", "l": "guidance", "s": "steps"}
# Word processors and macOS turn two hyphens into a dash.
_OPTION = re.compile(r"(?:^|[\s,])(?:--|[\u2013\u2014](?=[nwhdls]\s))([A-Za-z]+)(?:=|(?=[\s\d]|$))")
_KNOWN = "Use --n (negative prompt), --w, --h, --d (seed), --l (CFG) or --s (steps)."
_FIRST_REVISION_WITH_OPTIONS = 3


@dataclass(frozen=True)
class PromptLine:
    """A prompt, and what it sets for itself. None leaves the choice to the settings."""

    text: str
    negative: str | None = None
    width: int | None = None
    height: int | None = None
    seed: int | None = None
    guidance: float | None = None
    steps: int | None = None


def parse_prompt(line: str) -> PromptLine:
    """Split a line into its prompt and its options. Raises BadSetting."""
    _, *parts = _OPTION.split(line)
    options: dict[str, Any] = {}
    for letter, written in zip(parts[::2], parts[1::2], strict=True):
        if letter.lower() == "n":
            options["negative"] = written.strip() or None
        elif name := _SETTINGS.get(letter.lower()):
            options[name] = _option_value(letter, name, written.strip().rstrip(",;"))
        else:
            raise BadSetting(KEY, f"A prompt has the unknown option --{letter}.", _KNOWN)
    return PromptLine(without_options(line), **options)


def without_options(line: str) -> str:
    text, *options = _OPTION.split(line)
    return text.rstrip() if options else text


def run_prompts(lines: Iterable[str], settings: Settings) -> list[PromptLine]:
    """Parse a run's prompts. A run that began before prompts had options keeps them as text."""
    has_options = settings.train.revision >= _FIRST_REVISION_WITH_OPTIONS
    return [parse_prompt(line) if has_options else PromptLine(line) for line in lines]


def texts_to_encode(lines: Iterable[str], settings: Settings) -> list[str]:
    """List the prompts and the negative prompts that drawing these lines needs."""
    prompts = run_prompts(lines, settings)
    negatives = [*(each.negative for each in prompts), settings.sample.negative]
    return [*(each.text for each in prompts), *filter(None, negatives)]


def sample_value(name: str, text: str, key: str, title: str) -> float | None:
    """Read a number for `sample.NAME`. A BadSetting is about `key`, and calls the value `title`."""
    try:
        value: float | None = getattr(build_settings({"sample": {name: text}}).sample, name)
    except BadSetting as error:
        cause, advice = (t.replace(f"sample.{name}", title) for t in (error.cause, error.advice))
        raise BadSetting(key, cause, advice) from None
    return value


def _option_value(letter: str, name: str, written: str) -> float:
    title = f"A prompt's --{letter}"
    if (value := sample_value(name, written, KEY, title)) is None:
        raise BadSetting(KEY, f"{title} has no value.", "Put a number after it.")
    return value
