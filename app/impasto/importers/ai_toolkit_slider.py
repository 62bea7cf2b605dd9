"""Imports the `slider` table of ai-toolkit's three kinds of slider job."""

from collections.abc import Callable

from impasto.importers import folders
from impasto.importers.section import Section, numbered
from impasto.settings.values import as_list
from impasto_system.errors import Refused

_PICTURES = "jpg jpeg png webp"
_NO_ANCHORS = "No anchor prompt is held still while the slider is trained."


def put_slider(job: Section) -> None:
    """Turn the job's LoRA into a slider."""
    conversion = job.conversion
    if conversion.method != "lora":
        raise conversion.unsupported("a slider that is not a LoRA")
    conversion.change("train.method", "slider", "")
    conversion.choices["train.method"].sources += job.sources("type")
    SLIDERS[job.text("type")](job)


def put_strengths(samples: list[Section]) -> list[Section]:
    """Choose the strengths that samples are drawn at, and return each prompt once."""
    strengths = sorted({sample.number("network_multiplier", 1) for sample in samples})
    if len(strengths) > 1:
        for sample in samples:
            sample.put("slider.strengths", strengths, "network_multiplier")
    prompts: dict[str, Section] = {}
    for sample in samples:
        if prompts.setdefault(sample.text("prompt"), sample) is not sample:
            sample.leave_all("idle")
    return list(prompts.values())


def _put_concept(job: Section) -> None:
    slider = job.table("slider")
    _put_prompts(slider, "negative_prompt", "positive_prompt")
    slider.copy("guidance_strength", "slider.guidance", 3.0)
    slider.idle("anchor_class", "anchor_strength")
    # An empty anchor is one too: it holds the picture without a prompt still.
    has_anchor = job.conversion.given.get(slider.name("anchor_class")) is not None
    if has_anchor and slider.number("anchor_strength", 1):
        slider.differs(_NO_ANCHORS, "anchor_class")


def _put_targets(job: Section) -> None:
    conversion, slider = job.conversion, job.table("slider")
    target, *others = numbered(conversion, "slider.targets", slider.take("targets") or [{}])
    _put_prompts(target, "negative", "positive")
    target.put("slider.guidance", 1.0)
    # It weighs the targets against each other.
    target.idle("weight")
    if target.flag("shuffle"):
        target.differs("The words of the slider's prompts keep their order.", "shuffle")
    for other in others:
        other.leave_all("left_out", "A slider has one pair of prompts.")
        other.differs("Only the first of the slider's targets is trained.")
    if slider.get("anchors"):
        slider.differs(_NO_ANCHORS, "anchors")
    slider.idle("batch_full_slide", "low_ram")
    sides, note = folders.sides_of(slider, "resolutions", as_list(slider.get("resolutions", 512)))
    slider.put("data.resolution", max(sides), "resolutions", note=note)


def _put_prompts(slider: Section, less: str, more: str) -> None:
    slider.copy(less, "slider.less", "")
    slider.copy(more, "slider.more", "")
    slider.copy("target_class", "slider.neutral", "")


def _put_pairs(job: Section) -> None:
    conversion = job.conversion
    for pairs in numbered(conversion, "slider.datasets", job.table("slider").take("datasets")):
        if not (pairs.text("pos_folder") and pairs.text("neg_folder")):
            raise Refused(
                f"{conversion.file.name} is for a slider whose pairs are side by side in one "
                "picture, which Impasto does not train.",
                "Put the halves in two folders, name those as pos_folder and neg_folder, and "
                "import again.",
            )
        folders.add_folder(pairs, "pos_folder", _PICTURES)
        pairs.put("folder.subfolders", False)
        pairs.copy_path("neg_folder", "folder.before")
        folders.put_text(pairs, "target_class", "default_caption")
        folders.put_sizes(pairs, "size", [pairs.get("size", 512)])
        keys = [key for key in ("network_weight", "pos_weight", "neg_weight") if pairs.has(key)]
        pairs.idle(*keys)
        if any(abs(pairs.number(key, 1)) != 1 for key in keys):
            pairs.differs("Every pair is learned at the strengths -1 and 1.", *keys)


SLIDERS: dict[str, Callable[[Section], None]] = {
    "concept_slider": _put_concept,
    "slider": _put_targets,
    "image_reference_slider_trainer": _put_pairs,
}
