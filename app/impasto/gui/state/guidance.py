"""What the Train page shows around its fields: errors, automatic values, and what is unused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from impasto.dataset.examples.shares import FolderShare
from impasto.dataset.media.formats import pictures_and_clips
from impasto.gui import words
from impasto.gui.state.estimate import Estimate
from impasto.models.specs import FamilySpec
from impasto.planning.applicability import unused_settings
from impasto.planning.slider import slider_recipe
from impasto.settings.fields import offered_fields, with_labels
from impasto.settings.form import FolderForm, SettingsForm
from impasto.settings.overrides import build_settings
from impasto_system.errors import ImpastoError

AUTO = "auto"
_FOLLOW_FROM_STEPS = ("train.epochs", "train.minutes")


@dataclass(frozen=True, kw_only=True)
class Guidance:
    """Its mappings are by the setting's key."""

    problems: Mapping[str, str] = field(default_factory=dict)
    # Why a setting has no effect on this run.
    unused: Mapping[str, str] = field(default_factory=dict)
    # The values that Impasto will choose.
    chosen: Mapping[str, str] = field(default_factory=dict)
    spec: FamilySpec | None = None
    expected: Estimate | None = None

    @classmethod
    def of(
        cls,
        form: SettingsForm,
        problems: Mapping[str, ImpastoError],
        spec: FamilySpec | None,
        expected: Estimate | None,
    ) -> Self:
        typed = form.overrides(form.problems())
        settings = build_settings(spec.recipe if spec else {}, typed)
        if spec and settings.train.method == "slider":
            settings = build_settings(spec.recipe, slider_recipe(settings, spec), typed)
        return cls(
            problems={key: in_words(problem) for key, problem in problems.items()},
            unused={key: with_labels(why) for key, why in unused_settings(settings, spec).items()},
            chosen=expected.chosen() if expected else {},
            spec=spec,
            expected=expected,
        )

    def automatic(self, key: str) -> str:
        """Return the placeholder of a field that is left to Impasto."""
        if not (value := self.chosen.get(key)):
            return AUTO
        return f"about {value}" if key in _FOLLOW_FROM_STEPS else f"{AUTO}: {value}"

    def hidden(self, form: SettingsForm) -> set[str]:
        """Return the keys not to show. One that is changed stays, so that it can be reset."""
        return self.unused.keys() - form.values.keys() - self.problems.keys()


def in_words(told: str | ImpastoError) -> str:
    """Word an error with the labels that the page shows."""
    return with_labels(words.message(told))


def changes(form: SettingsForm, without: Collection[str]) -> list[str]:
    """Describe each changed setting, such as "Batch size: 2"."""
    return [
        f"{each.label}: {', '.join(form.values[key].splitlines())}"
        for key, each in offered_fields().items()
        if key in form.values and key not in without
    ]


def folder_facts(folder: FolderForm, share: FolderShare | None) -> str:
    """Describe a folder: its pictures once they are counted, its repeats, and its other options."""
    repeats, count = folder.options.get("repeats", "1"), ""
    if share:
        count = pictures_and_clips(share.pictures - share.clips, share.clips)
        if not share.pictures:
            return "All of it is held out, for validation"
        repeats = " to ".join(
            dict.fromkeys(f"{n:g}" for n in (share.repeats[0], share.repeats[-1]))
        )
    repeats += " repeat" if repeats == "1" else " repeats"
    weight = f"{count} \N{MULTIPLICATION SIGN} {repeats}" if count else repeats
    return words.DOT.join(filter(None, [weight, folder.summary(without=["repeats"])]))
