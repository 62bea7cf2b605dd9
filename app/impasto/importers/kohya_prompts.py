"""Imports the sample prompts of sd-scripts and musubi-tuner, whose files have the same forms."""

from typing import Any

from impasto.importers import shared
from impasto.importers.files import read_document
from impasto.importers.prompts import put_samples
from impasto.importers.section import Section, numbered
from impasto.settings.config_file import read_text

_OPTIONS = {"l": "scale", "g": "guidance_scale", "ss": "sample_sampler"}


def put_sampling(args: Section) -> None:
    prompts = read_prompts(args, _OPTIONS)
    # FLUX.1 has a distilled guidance value (--g), besides the CFG scale (--l).
    has_own = args.conversion.like == "flux1-dev" and any(p.has("guidance_scale") for p in prompts)
    put_samples(prompts, "sample_steps", "guidance_scale" if has_own else "scale", "frames")
    put_interval(args, prompts)


def put_interval(args: Section, prompts: list[Section]) -> None:
    if not args.get("sample_prompts") and not prompts:
        args.put("sample.every", 0, "sample_prompts")
        args.idle("sample_every_n_epochs")
    elif args.whole("sample_every_n_epochs"):
        args.copy("sample_every_n_epochs", "sample.every_epochs", 0)
    else:
        args.copy("sample_every_n_steps", "sample.every", 0)


def read_prompts(args: Section, options: dict[str, str]) -> list[Section]:
    """Return each prompt as a section. `options` has the keys that a line's letters stand for."""
    conversion, key = args.conversion, "sample_prompts"
    common, file = None, None
    # A kohya_ss config holds the prompts themselves, not the path of a file.
    if conversion.tool == "kohya_ss" and not args.name(key).startswith("--"):
        if entries := _lines(args.text(key)):
            args.mark("carried", "", key)
    elif (file := args.companion(key, is_data=False)) is None:
        return []
    elif file.suffix.lower() == ".txt":
        entries = _lines(read_text(file))
    elif file.suffix.lower() == ".toml":
        common = Section(conversion, read_document(file).get("prompt"), "prompt.", file=file)
        entries = common.take("subset")
    else:
        entries = Section(conversion, {"prompts": read_document(file)}, file=file).take("prompts")
    tables = (
        shared.prompt_line(each, " --", options) if isinstance(each, str) else each
        for each in entries
    )
    return list(numbered(conversion, "prompts", tables, common, file))


def _lines(text: str) -> list[Any]:
    return [line.strip() for line in text.splitlines() if line.strip() and line[0] != "#"]
