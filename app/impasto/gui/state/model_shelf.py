"""What the window has found out about the models to choose from."""

from dataclasses import dataclass, field
from pathlib import Path

from impasto.gui import words
from impasto.machine import model_list
from impasto.machine.model_list import Fit, ListedModel
from impasto.models import library
from impasto.models.inventory import LibraryModel, take_inventory
from impasto.models.specs import unhosted_models
from impasto.settings.fields import with_labels
from impasto.settings.overrides import Overrides
from impasto_system.progress import Reporter
from impasto_system.text import counted


@dataclass
class ModelShelf:
    """It starts as the bare catalog. `look_up` and `plan_families` are slow, and fill it in."""

    models: list[ListedModel] = field(default_factory=model_list.catalog_at_a_glance)
    folders: list[Path] = field(default_factory=list)
    unusable: list[LibraryModel] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # By family, as planned with the `device` settings.
    fits: dict[str, Fit] = field(default_factory=dict)
    device: Overrides = field(default_factory=dict)

    def take_listing(self, found: "ModelShelf") -> None:
        self.models, self.folders = found.models, found.folders
        self.unusable, self.problems = found.unusable, found.problems

    def plan_for(self, device: Overrides) -> None:
        """Drop the plans for other settings, and those that failed: RAM may be free by now."""
        kept = {name: fit for name, fit in self.fits.items() if fit.verdict != "does_not_fit"}
        self.device, self.fits = device, kept if device == self.device else {}

    def unplanned(self) -> set[str]:
        return {model.family for model in self.models} - self.fits.keys()

    def found(self, search: str, only: str) -> list[ListedModel]:
        """List the models that match. `only` is "all", "here" or "fits"."""

        def passes(model: ListedModel) -> bool:
            fit = self.fits.get(model.family)
            fits = fit and fit.verdict != "does_not_fit"
            return bool({"here": model.is_here or model.is_own, "fits": fits}.get(only, True))

        return [model for model in self.models if passes(model) and model.matches(search)]

    def detail(self, model: ListedModel | None) -> str:
        if model is None:
            return "Pick the one that you make pictures with: a LoRA fits only its own kind."
        fit = self.fits.get(model.family)
        how = with_labels(fit.detail) if fit else "Working out how it fits…"
        if model.needs_file:
            page = unhosted_models()[model.source][0].page
            return f"You will be asked for its file, which is at {page}\n{how}"
        return f"{words.place(Path(model.source))}\n{how}" if model.is_own else how

    def news(self) -> str:
        """Say what the search of the user's folders found."""
        own = sum(model.is_own for model in self.models)
        found = f"{counted(own, 'model')} found." if own else "No model of your own was found."
        unusable = f"{counted(len(self.unusable), 'file')} cannot be trained."
        return " ".join([found, *([unusable] if self.unusable else []), *self.problems])


def look_up(_: Reporter) -> ModelShelf:
    inventory = take_inventory()
    return ModelShelf(
        models=[*model_list.listed_own(inventory), *model_list.listed_catalog()],
        folders=library.library_folders(),
        unusable=[entry for entry in inventory if entry.kind == "unusable"],
        problems=library.problems(),
    )


def plan_families(families: set[str], device: Overrides, _: Reporter) -> dict[str, Fit]:
    return model_list.plan_fits(families, device)
