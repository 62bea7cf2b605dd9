"""Recognises the fine-tunes that have their own way of prompting, such as Pony."""

import re
from pathlib import Path

from impasto.models.names import model_name, words
from impasto.models.specs import FamilySpec, Habits


def habits_of(source: str, spec: FamilySpec) -> Habits | None:
    """Go by the name of a file, a folder or a repository: the weights do not tell."""
    name = words(model_name(Path(source)))
    return next((each for each in spec.habits if re.search(each.named, name)), None)


def with_quality_tags(prompt: str, habits: Habits | None) -> str:
    """Begin a prompt with those of the model's quality tags that it lacks."""
    if not habits:
        return prompt
    present = {tag.strip().lower() for tag in prompt.split(",")}
    lacking = [tag for tag in habits.quality_tags.split(", ") if tag not in present]
    return ", ".join(filter(None, [*lacking, prompt]))
