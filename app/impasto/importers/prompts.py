"""Imports sample prompts. What a prompt sets for itself becomes its options, such as `--n blur`."""

from collections.abc import Sequence

from impasto.importers.conversion import Choice, Conversion
from impasto.importers.section import Section
from impasto.models.specs import FamilySpec
from impasto.planning.validate import possible_sizes
from impasto.settings.overrides import BadSetting
from impasto.settings.prompts import KEY, parse_prompt
from impasto_system.text import nfc

_LETTERS = {"width": "w", "height": "h", "seed": "d", "guidance": "l", "steps": "s"}
_SIZES = ("width", "height")
_NEGATIVE = ("negative_prompt", "neg")


def put_samples(samples: Sequence[Section], steps: str, guidance: str, frames: str) -> None:
    """Set the sample settings. `steps`, `guidance` and `frames` are the other trainer's keys.

    The first value of each is the run's, and a prompt keeps its own where that differs.
    `write_prompts` must follow, once the model is known.
    """
    keys = {name: name for name in _LETTERS} | {"steps": steps, "guidance": guidance}
    prompts = Choice([])
    for sample in samples:
        own = {"text": _one_line(sample.text("prompt"))}
        prompts.sources += sample.sources("prompt")
        if negative := next(filter(sample.text, _NEGATIVE), None):
            own["negative"] = _one_line(sample.text(negative))
            prompts.sources += sample.sources(negative)
        for name, key in (keys | {"frames": frames}).items():
            if sample.get(key) is None:
                continue
            value = sample.read(key, 0.0 if name == "guidance" else 0)
            if name in _LETTERS and value != sample.conversion.value(f"sample.{name}", value):
                own[name] = value
                prompts.sources += sample.sources(key)
            else:
                sample.put(f"sample.{name}", value, key)
        prompts.value.append(own)
    if samples:
        samples[0].conversion.choose(KEY, prompts)


def put_pictures(sample: Section, keys: list[str]) -> None:
    """Choose the picture that samples start from, and their further references."""
    conversion = sample.conversion
    # All samples start from the same pictures, so those of two samples must not be mixed.
    if conversion.value("sample.picture") and not conversion.value("sample.references"):
        further = filter(sample.text, keys[1:])
        sample.mark("left_out", "All samples start from the first one's picture.", *further)
        keys = keys[:1]
    sample.copy_paths(keys, "sample.picture", "sample.references")


def write_prompts(conversion: Conversion, spec: FamilySpec) -> None:
    """Turn what `put_samples` noted into lines, with only the options that the run will take."""
    if (prompts := conversion.choices.get(KEY)) is None:
        return
    sizes, has_one_size = possible_sizes(spec), _starts_from_a_picture(conversion, spec)
    lines, notes = [], []
    for own in prompts.value:
        parts = [own["text"]]
        for name in (name for name in _LETTERS if name in own):
            value = own[name]
            if name in _SIZES and has_one_size:
                notes.append("Samples that start from a picture all have one size.")
                continue
            if name in _SIZES and value not in sizes[f"sample.{name}"]:
                value = sizes[f"sample.{name}"].nearest(value)
                notes.append(f"Sizes are the nearest that {spec.title} takes.")
            parts.append(f"--{_LETTERS[name]} {value}")
        parts += [f"--n {own['negative']}"] if "negative" in own else []
        for option in parts[1:]:
            try:
                parse_prompt(option)
            except BadSetting as error:
                parts.remove(option)
                notes.append(f"{error.cause} It is left out.")
        lines.append(" ".join(parts).strip())
    conversion.change(KEY, lines, " ".join(dict.fromkeys(notes)))


def _starts_from_a_picture(conversion: Conversion, spec: FamilySpec) -> bool:
    has_pairs = any("before" in folder.options for folder in conversion.folders)
    is_asked = conversion.value("sample.picture") or conversion.value("model.image_to_video")
    return bool(spec.source and (has_pairs or is_asked or not spec.source.optional))


def _one_line(text: str) -> str:
    return nfc(" ".join(text.split()))
