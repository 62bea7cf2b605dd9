"""The pictures that are drawn to judge a checkpoint, and their default prompts."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from impasto.dataset.captions.text import (
    TRIGGER_PLACEHOLDER,
    has_trigger,
    whole_word,
    with_subject,
    with_trigger,
)
from impasto.dataset.examples.training_set import TrainingSet
from impasto.models.specs import FamilySpec
from impasto.settings.overrides import Overrides
from impasto.settings.presets import purposes
from impasto.settings.schema import Settings

PromptKind = Literal["subject", "scene", "stranger"]
# Enough rounds to detect a tenth of the way from the base model to the photos, on Toyland.
CLOSE_ROUNDS = 6
# One round is too few images per checkpoint to stop a run early.
_ROUNDS_TO_STOP_BY = 3
_SMALL_PICTURE = 256 * 256
_SCENES = 3
# What follows these words is the setting, which a scene replaces.
_PLACES = {"in", "on", "at", "with", "against", "by"}
_LOOSE_ENDS = {"a", "an", "the", "of", "and", "is", ","}
_LONGEST_SUBJECT = 10


class JudgePrompt(NamedTuple):
    kind: PromptKind
    prompt: str
    round: int


def judge_prompts(settings: Settings, triggers: Sequence[str]) -> list[JudgePrompt]:
    """List the pictures to draw, round by round. A round has one of each kind, and one seed."""
    judge = settings.judge
    prompts: dict[PromptKind, Sequence[str] | None] = {
        "subject": judge.subject_prompts or [""],
        "scene": judge.scene_prompts,
        "stranger": judge.stranger_prompts,
    }
    return [
        JudgePrompt(kind, with_triggers(texts[number % len(texts)], triggers), number)
        for number in range(judge.rounds or 0)
        for kind, texts in prompts.items()
        if texts
    ]


def with_triggers(prompt: str, triggers: Sequence[str]) -> str:
    return prompt.replace(TRIGGER_PLACEHOLDER, ", ".join(triggers))


def ends_by_verdict(settings: Settings) -> bool:
    return settings.train.until == "good" or bool(settings.validation.patience)


def steps_between_judgements(settings: Settings) -> int:
    """Return the interval, or 0 for a run that is not judged while it trains."""
    every = settings.sample.every or (settings.validation.every if ends_by_verdict(settings) else 0)
    return (every or 0) if settings.judge.rounds else 0


def why_not_judged(settings: Settings, spec: FamilySpec, data: TrainingSet) -> str | None:
    if settings.train.method == "slider":
        return "Impasto judges likeness, and a slider learns a direction."
    if spec.continues_first_frames(settings.model.image_to_video) or any(
        example.frames > 1 for example in data.own
    ):
        return "Impasto judges pictures, and this run learns motion."
    if any(example.before for example in data.own):
        return "Impasto judges likeness, and this run learns an edit."
    return None


def default_judge_prompts(
    settings: Settings, spec: FamilySpec, data: TrainingSet, pixels: int
) -> Overrides:
    """Return the default `judge` settings, for samples with an area of `pixels`."""
    if why_not_judged(settings, spec, data):
        return {"rounds": 0}
    # Without a text encoder a round is one image, and it takes several to measure the variance.
    is_cheap = pixels <= _SMALL_PICTURE or not spec.components.text
    rounds = CLOSE_ROUNDS if is_cheap else _ROUNDS_TO_STOP_BY if ends_by_verdict(settings) else 1
    return {"rounds": rounds} | (_prompts(settings, data) if spec.components.text else {})


def sample_prompts(table: Overrides) -> list[str]:
    """Return three sample prompts. They include the judge's first round, which then comes free."""
    subjects, scenes, strangers = (table.get(f"{k}_prompts", ()) for k in get_args(PromptKind))
    return [*subjects[:1], *scenes[:1], *strangers[:1], *scenes[1:]][:3]


def _prompts(settings: Settings, data: TrainingSet) -> Overrides:
    purpose = purposes()[settings.train.purpose]
    captions = [example.captions[0] for example in data.own]
    subject = _shared_start(captions)
    if not any(has_trigger(subject, trigger) for trigger in data.triggers):
        subject = with_trigger(subject, "".join(data.triggers[:1]))
    unseen_first = sorted(
        purpose.scenes, key=lambda word: any(map(whole_word(word).search, captions))
    )
    scenes = [_joined(subject, purpose.scenes[word]) for word in unseen_first[:_SCENES]]
    pairs = {}
    for caption in itertools.islice(dict.fromkeys(captions), CLOSE_ROUNDS):
        stranger = caption
        for trigger in data.triggers:
            stranger = with_subject(stranger, trigger, settings.prior.subject.strip())
        own = caption if stranger else _joined(caption, purpose.plain_prompt)
        pairs[own] = stranger or purpose.plain_prompt
    table = {"subject_prompts": list(pairs), "scene_prompts": scenes}
    # A style is meant to show in every picture.
    can_leak = data.triggers and settings.train.purpose != "style"
    return table | ({"stranger_prompts": list(pairs.values())} if can_leak else {})


def _shared_start(captions: Sequence[str]) -> str:
    """Return the words that four captions in five begin with, such as "ohwx, a photo of a cat"."""
    shared: tuple[str, ...] = ()
    starts = [caption.replace(",", " , ").split() for caption in captions]
    for length in range(1, _LONGEST_SUBJECT + 1):
        words, count = Counter(tuple(start[:length]) for start in starts).most_common(1)[0]
        if 5 * count < 4 * len(captions) or _PLACES.intersection(words):
            break
        shared = words
    while shared and shared[-1].lower() in _LOOSE_ENDS:
        shared = shared[:-1]
    return " ".join(shared).replace(" ,", ",")


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))
