"""Finds the pictures that may be shared, and copies them with nothing else inside."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from impasto.dataset.captions.text import has_trigger
from impasto.dataset.media.digests import digest_if_readable
from impasto.dataset.media.pictures import read_picture
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.events import Sample
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.samples import write_sample
from impasto.runs.publishing.details import one_line
from impasto.runs.starting.provenance import read_pictures
from impasto.runs.state import RunState
from impasto.settings.schema import Settings
from impasto_system.errors import Refused
from impasto_system.files import write_atomically

# A PNG's `parameters`, in the three lines that Impasto writes.
_PARAMETERS = re.compile(
    r"(?P<prompt>.*?) ?(?:<lora:[^:>]*:(?P<strength>[^:>]+)>)?\n"
    r"Negative prompt: ?(?P<negative>.*)\n(?P<recipe>Steps: .*)"
)
# The rest of a recipe names files.
_SHARED_KEYS = ("Steps", "Sampler", "CFG scale", "Distilled CFG Scale", "Seed", "Size")


@dataclass(frozen=True)
class Shown:
    """A picture or a clip for the gallery."""

    file: Path
    # None for a picture that the user brought.
    step: int | None = None
    prompt: str = ""
    negative: str = ""
    strength: str = "1"
    recipe: Mapping[str, str] = field(default_factory=dict, compare=False)
    video: Path | None = None

    def without_prompts(self) -> "Shown":
        return replace(self, prompt="", negative="")


@dataclass(frozen=True)
class Offer:
    """The pictures to choose from, and what the user should know about them."""

    samples: tuple[Shown, ...] = ()
    # Those from the test bench, the newest first. They are shared only if they are picked.
    tries: tuple[Shown, ...] = ()
    notes: tuple[str, ...] = ()


def offer_pictures(
    run: RunFolder, settings: Settings, state: RunState, checkpoint: Checkpoint
) -> Offer:
    """List a checkpoint's samples, or the nearest step's. Those with a trigger come first."""
    if any(is_training_photo(run, settings, each) for each in settings.sample.pictures):
        note = "The samples start from one of your training photos, so they are left out."
        return Offer(notes=(note,))
    drawn = [s for s in state.samples.values() if s.step and (run.samples / s.file).is_file()]
    steps = sorted({each.step for each in drawn}, reverse=True)
    step = min(steps, key=lambda each: abs(each - checkpoint.step), default=checkpoint.step)
    samples = [_of_sample(run, each) for each in drawn if each.step == step]
    triggers = checkpoint.metadata.triggers
    samples.sort(key=lambda each: not any(has_trigger(each.prompt, word) for word in triggers))
    tried = run.bench.glob(f"step-{checkpoint.step:06}-x*.png")
    newest = sorted(tried, key=lambda file: file.stat().st_mtime, reverse=True)
    tries = [_read(file, checkpoint.step) for file in newest if "-x0-" not in file.name[:16]]
    notes = []
    if step != checkpoint.step:
        notes.append(f"Step {checkpoint.step:,} has no samples, so these are of step {step:,}.")
    if (judged := state.judgements.get(step)) and judged.copying:
        notes.append("This step can draw near-copies of your photos. Look before you share them.")
    return Offer(tuple(samples), tuple(tries), tuple(notes))


def picture_at(path: Path, offer: Offer, run: RunFolder, settings: Settings) -> Shown:
    """Return the offered picture at `path`, or one that the user made elsewhere."""
    path = path.expanduser().resolve()
    for each in (*offer.samples, *offer.tries):
        if path in (each.file.resolve(), each.video and each.video.resolve()):
            return each
    if is_training_photo(run, settings, path):
        raise Refused(f"{path.name} is one of your training photos.", "Choose a drawn picture.")
    if path.is_relative_to(run.path.resolve()):
        cause = f"{path.name} is not a sample that can be shared with this checkpoint."
        raise Refused(cause, " ".join(offer.notes) or "Choose one that was drawn at its step.")
    read_picture(path, (1, 1))
    return Shown(path)


def data_folders(settings: Settings) -> list[Path]:
    """List the folders of the training photos, with those of an edit's references."""
    own = [folder.path for folder in settings.data.folders]
    references = [each for f in settings.data.folders for each in f.reference_folders(f.path)]
    return [folder.resolve() for folder in (*own, *references)]


def is_training_photo(run: RunFolder, settings: Settings, path: Path) -> bool:
    """Tell whether a file lies among the run's photos, or is a copy of one."""
    if any(map(path.resolve().is_relative_to, data_folders(settings))):
        return True
    return digest_if_readable(path) in {picture.digest for picture in read_pictures(run) or ()}


def write_shown(
    shown: Shown, folder: Path, stem: str, model: str, adapters: Mapping[str, str]
) -> Shown:
    """Copy a picture's pixels, and its clip. Return it with the new files.

    `adapters` has the SHA-256 of each adapter that drew it, by its published name.
    """
    pixels = np.asarray(read_picture(shown.file))[None]
    files = write_sample(folder, stem, pixels, parameters=_parameters(shown, model, adapters))
    video = shown.video and folder / f"{stem}.mp4"
    if shown.video and video:
        write_atomically(video, shown.video.read_bytes())
    return replace(shown, file=folder / files.picture, video=video)


def prompts_of(pictures: Iterable[Shown]) -> list[str]:
    """List all the text that sharing these pictures' prompts would reveal."""
    texts = (text for each in pictures for text in (each.prompt, each.negative))
    return list(dict.fromkeys(filter(None, texts)))


def _of_sample(run: RunFolder, sample: Sample) -> Shown:
    shown = _read(run.samples / sample.file, sample.step, sample.prompt)
    # At strength 0 a picture's parameters name no LoRA.
    return shown if sample.strength is None else replace(shown, strength=f"{sample.strength:g}")


def _read(file: Path, step: int, prompt: str = "") -> Shown:
    video = file.with_suffix(".mp4")
    shown = Shown(file, step, one_line(prompt), video=video if video.is_file() else None)
    try:
        with Image.open(file, formats=["PNG"]) as picture:
            found = _PARAMETERS.fullmatch(str(picture.info.get("parameters", "")))
    except (OSError, ValueError):
        return shown
    if not found:
        return shown
    pairs = (entry.partition(": ") for entry in found["recipe"].split(", "))
    return replace(
        shown,
        prompt=one_line(found["prompt"]),
        negative=one_line(found["negative"]),
        strength=found["strength"] or "1",
        recipe={key: value for key, _, value in pairs if key in _SHARED_KEYS},
    )


def _parameters(shown: Shown, model: str, adapters: Mapping[str, str]) -> str:
    if not shown.recipe:
        return ""
    recipe = {**shown.recipe, "Model": one_line(re.sub(r'[,:"{}]', " ", model))}
    if adapters:
        # Civitai links a picture to the upload whose hash begins with these ten digits.
        recipe["Hashes"] = json.dumps({f"lora:{n}": each[:10] for n, each in adapters.items()})
    tags = (f"<lora:{name}:{shown.strength}>" for name in adapters)
    lines = (
        " ".join([shown.prompt, *tags]).strip(),
        f"Negative prompt: {shown.negative}",
        ", ".join(f"{key}: {value}" for key, value in recipe.items()),
    )
    return "\n".join(lines)
