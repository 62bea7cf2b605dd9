"""Writes a model card: the YAML that Hugging Face reads, and Markdown for people."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from impasto.models.specs import family_spec
from impasto.runs.checkpoints import CheckpointMetadata
from impasto.runs.outputs.export import NOUNS, diffusers_warning
from impasto.runs.publishing.details import Details, one_line
from impasto.runs.publishing.licences import binds_derived_models, licence_of
from impasto.runs.publishing.pictures import Shown
from impasto.settings.schema import ModelSettings, Settings
from impasto.settings.values import is_hub_id
from impasto_system.text import counted

# Marks that mean something anywhere in a line ($ opens a formula), and at its start.
_MARKS = re.compile(r"[`*_\[\]<>#|~&$]|^[-+=]|(?<=\d)[.)](?= |$)")


def model_card(
    details: Details,
    settings: Settings,
    metadata: CheckpointMetadata,
    files: Sequence[str],
    gallery: Sequence[Shown],
) -> str:
    """Return README.md. The gallery's files are given from the card's folder."""
    entries = _front_matter(details, settings, metadata, gallery)
    # A folded value could put `---` on a line of its own, which ends the front matter.
    front = yaml.safe_dump(entries, sort_keys=False, allow_unicode=True, width=math.inf)
    blocks = [
        f"---\n{front}---",
        f"# {as_text(details.name)}",
        _summary(details, metadata),
        "<Gallery />" if gallery else "",
        _other_steps(gallery, metadata.step),
        *map(as_text, details.description.splitlines()),
        *_use(details, metadata, files),
        _on_top_of(settings.model),
        *(_slider(settings, gallery) if _is_slider(settings) else [_strengths(gallery)]),
        *_training(settings, metadata),
        *_licence(details, metadata.family),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_text(line: str) -> str:
    """Escape a line, so that Markdown shows it as it is."""
    # Hugging Face takes two backslashes and a bracket for a formula, so this one is an entity.
    return "&#92;".join(_MARKS.sub(r"\\\g<0>", part) for part in line.split("\\"))


def _front_matter(
    details: Details, settings: Settings, metadata: CheckpointMetadata, gallery: Sequence[Shown]
) -> dict[str, Any]:
    ancestor, method = details.ancestor(metadata.family), metadata.method
    task = _task(settings, metadata.family)
    kinds = {"full": [], "embedding": ["textual_inversion"]}
    slider = ["slider"] if _is_slider(settings) else []
    entries = {
        **licence_of(details.licence, ancestor).entries,
        "base_model": details.base_model if is_hub_id(details.base_model) else ancestor.hub_id,
        "base_model_relation": "finetune" if method == "full" else "adapter",
        "pipeline_tag": task,
        "library_name": None if method == "full" or diffusers_warning(metadata) else "diffusers",
        "tags": [task, *kinds.get(method, ["lora", "template:diffusion-lora"]), *slider, "impasto"],
        "instance_prompt": ", ".join(details.trigger_words),
        "widget": list(map(_example, gallery)),
    }
    return {key: value for key, value in entries.items() if value}


def _task(settings: Settings, family: str) -> str:
    spec = family_spec(family)
    if spec.frame_step:
        continues = spec.continues_first_frames(settings.model.image_to_video)
        return "image-to-video" if continues else "text-to-video"
    if not spec.components.text:
        return "unconditional-image-generation"
    edits = any(f.before for f in settings.data.folders) and not _is_slider(settings)
    return "image-to-image" if edits else "text-to-image"


def _is_slider(settings: Settings) -> bool:
    return settings.train.method == "slider"


def _example(shown: Shown) -> dict[str, Any]:
    negative = {"parameters": {"negative_prompt": shown.negative}} if shown.negative else {}
    url = Path(shown.video or shown.file).as_posix()
    # A dash is what Hugging Face's own form writes for a picture without a prompt.
    return {"text": shown.prompt or "-", **negative, "output": {"url": url}}


def _summary(details: Details, metadata: CheckpointMetadata) -> str:
    spec = family_spec(metadata.family)
    title = spec.distilled.title if spec.distilled and metadata.is_distilled else spec.title
    kind = f"{title} {NOUNS[metadata.method]}"
    by = f" by {details.author}" if details.author else ""
    base = f", trained on {details.base_model}" if details.base_model else ""
    return as_text(f"{kind}{by}{base}.")


def _other_steps(gallery: Sequence[Shown], step: int) -> str:
    others = sorted({each.step for each in gallery if each.step} - {step})
    return " ".join(f"Samples were drawn at step {each:,} of the same run." for each in others)


def _strengths(gallery: Sequence[Shown]) -> str:
    """Name the strengths that the pictures were drawn at, unless all have the usual one."""
    strengths = list(dict.fromkeys(each.strength for each in gallery if each.step))
    if strengths in ([], ["1"]):
        return ""
    return as_text(f"The samples were drawn at strength {' and '.join(strengths)}.")


def _slider(settings: Settings, gallery: Sequence[Shown]) -> list[str]:
    """Say how a slider is used, and show the first picture at each strength side by side."""
    slider = settings.slider
    less, more = (f'"{one_line(prompt)}"' for prompt in (slider.less, slider.more))
    ends = (
        f"Below 0 it moves towards {less}, and above 0 towards {more}."
        if slider.has_prompts
        else "Below 0 it gives less of what it learned, and above 0 more."
    )
    use = f"This is a slider: its strength is the control. {ends} It was trained at -1 and 1."
    firsts = {each.strength: each for each in reversed(gallery) if each.step}
    strengths = sorted(firsts, key=float)
    rows = (
        [f"Strength {each}" for each in strengths],
        ["---"] * len(strengths),
        [f"![]({firsts[each].file.as_posix()})" for each in strengths],
    )
    return [as_text(use), "\n".join(f"| {' | '.join(row)} |" for row in rows if row)]


def _on_top_of(model: ModelSettings) -> str:
    """Say that frozen LoRAs took part. Their names may be private, so only their strengths show."""
    strengths = [each for each in model.lora_strengths or [1] * len(model.loras) if each]
    if not strengths:
        return ""
    listed = " and ".join(f"{each:g}" for each in strengths)
    them = "them" if len(strengths) > 1 else "that one"
    return as_text(
        f"It was trained and sampled on top of {counted(len(strengths), 'other LoRA')}, "
        f"at strength {listed}. It does not contain {them}, and may look different alone."
    )


def _use(details: Details, metadata: CheckpointMetadata, files: Sequence[str]) -> list[str]:
    words = ", ".join(map(as_text, details.trigger_words))
    names = " and ".join(f"[{as_text(name)}]({name})" for name in files)
    where = {
        "full": f"Load {names} in place of the base model.",
        "embedding": f"In ComfyUI, put {names} in `models/embeddings`, and write "
        f"`embedding:{details.stem}` in your prompt.",
    }.get(metadata.method, f"In ComfyUI, put {names} in `models/loras`.")
    if metadata.experts:
        where += " Apply each file to the model of the noise level in its name."
    return [
        "## Use",
        words and f"Trigger words: {words}",
        where,
        as_text(diffusers_warning(metadata) or ""),
    ]


def _training(settings: Settings, metadata: CheckpointMetadata) -> list[str]:
    train, has_rank = settings.train, metadata.method not in ("full", "embedding")
    facts = {
        "Steps": f"{metadata.step:,}",
        "Pictures": metadata.pictures and f"{metadata.pictures:,}",
        "Resolution": settings.data.resolution,
        "Rank": has_rank and metadata.rank,
        "Alpha": has_rank and f"{metadata.alpha:g}",
        "Learning rate": train.learning_rate,
        "Optimizer": train.optimizer,
        "Schedule": train.schedule,
    }
    rows = (f"| {name} | {as_text(str(value))} |" for name, value in facts.items() if value)
    table = "\n".join(["| Setting | Value |", "|---|---|", *rows])
    return ["## Training", "Trained with Impasto.", table]


def _licence(details: Details, family: str) -> list[str]:
    base = details.ancestor(family)
    said = f"{as_text(licence_of(details.licence, base).title)}."
    if binds_derived_models(base):
        link = f"[{as_text(base.title)}](https://huggingface.co/{base.hub_id})"
        said += f" It derives from {link}, so that model's terms apply ({as_text(base.licence)})."
    return ["## Licence", said]
