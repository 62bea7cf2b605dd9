"""The models to choose from: what each is good for, whether it is here, and whether it fits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from impasto.models.hub import download
from impasto.models.inventory import LibraryModel
from impasto.models.specs import FamilySpec, catalog_models, family_spec, unhosted_models
from impasto.planning.forecast import Forecast, describe_workload, forecast
from impasto.planning.resolve import resolve_recipe
from impasto.runs.phrases import size
from impasto.settings.overrides import Overrides
from impasto_installers.machine import Machine


@dataclass(frozen=True)
class Fit:
    """How a LoRA of the model's usual settings fits this machine."""

    verdict: Literal["fits", "does_not_fit", "cpu"]
    headline: str
    detail: str


@dataclass(frozen=True, kw_only=True)
class ListedModel:
    # What model.source takes: a catalog name, or the path of one of the user's own.
    source: str
    title: str
    family: str
    good_for: str
    licence: str
    is_own: bool
    is_gated: bool = False
    # Whether it only stands for a file that the user has to choose.
    needs_file: bool = False
    # None until the disk has been looked at.
    is_here: bool | None = None
    # What is still to be downloaded.
    download: str = ""

    @property
    def whereabouts(self) -> str:
        return "On this computer" if self.is_here else self.download

    def matches(self, search: str) -> bool:
        text = f"{self.title} {self.source} {self.family} {self.good_for} {self.licence}".casefold()
        return all(word in text for word in search.casefold().split())


def catalog_at_a_glance() -> list[ListedModel]:
    """List the catalog with no look at the disk or the GPU. Video follows pictures."""

    def order(model: ListedModel) -> tuple[bool, bool, str]:
        spec = family_spec(model.family)
        return not spec.components.text, bool(spec.frame_step), model.title.casefold()

    hosted = [
        ListedModel(
            source=model.name,
            title=model.title,
            family=family_spec(model.name).full_name,
            good_for=model.good_for,
            licence=model.licence,
            is_own=False,
            is_gated=model.gated,
        )
        for model in catalog_models().values()
    ]
    unhosted = [
        ListedModel(
            source=model.name,
            title=model.title,
            family=spec.full_name,
            good_for=model.good_for,
            licence=model.licence,
            is_own=False,
            needs_file=True,
            is_here=False,
            download="Needs your file",
        )
        for model, spec in unhosted_models().values()
    ]
    return sorted([*hosted, *unhosted], key=order)


def listed_catalog() -> list[ListedModel]:
    """List the catalog, with what is downloaded already. It needs no network."""
    return list(map(_looked_up, catalog_at_a_glance()))


def listed_own(inventory: Sequence[LibraryModel]) -> list[ListedModel]:
    entries = sorted(inventory, key=lambda entry: entry.path.name.casefold())
    return [_own(entry, family_spec(entry.family)) for entry in entries if entry.family]


def plan_fits(
    families: Iterable[str], device: Overrides | None = None, vram_gib: float | None = None
) -> dict[str, Fit]:
    """Plan each family with the `device` settings. Each takes a fraction of a second."""
    # Splitting a clip's tokens is a choice for one family, and the others would refuse it.
    device = {name: value for name, value in (device or {}).items() if name != "sequence_split"}
    machine = Machine.detect()
    return {name: _plan(family_spec(name), device, vram_gib, machine) for name in set(families)}


def _looked_up(listed: ListedModel) -> ListedModel:
    if listed.needs_file:
        return listed
    model = catalog_models()[listed.source]
    if (cached := download.cached_description(model.hub_id)) and download.is_downloaded(cached):
        return replace(listed, is_here=True)
    return replace(listed, is_here=False, download=f"{size(model.download_gib * 2**30)} download")


def _own(entry: LibraryModel, spec: FamilySpec) -> ListedModel:
    return ListedModel(
        source=str(entry.path),
        title=entry.path.name,
        family=spec.full_name,
        good_for=f"Your own {entry.title}.",
        # A file does not say what its own licence is.
        licence=f"Base model: {spec.base_model.licence}",
        is_own=True,
        is_here=not entry.missing,
        download=f"Downloads {', '.join(entry.missing)}" if entry.missing else "",
    )


def _plan(family: FamilySpec, device: Overrides, vram_gib: float | None, machine: Machine) -> Fit:
    spec, recipe = resolve_recipe({"model": {"source": family.base_model.hub_id}, "device": device})
    expected = forecast(describe_workload(spec, recipe), recipe, vram_gib, machine=machine)
    frames = f" and {recipe.data.frames} frames" if recipe.data.frames else ""
    return _describe(expected, f"At {recipe.data.resolution} px{frames}")


def _describe(expected: Forecast, at_size: str) -> Fit:
    plan, ram = expected.plan, f"{expected.ram_gib:.0f} GiB of RAM"
    if problem := expected.problem:
        return Fit("does_not_fit", "Does not fit", f"{problem.cause} {problem.advice}")
    if not expected.has_card:
        return Fit("cpu", "On the CPU", f"{at_size} it takes about {ram}. No GPU is used.")
    savings = {
        f"{plan.weights} quantization": plan.weights != "full",
        "block swap": plan.stream,
        "offloading": plan.offload and not plan.stream,
    }
    needed = " and ".join(name for name, is_needed in savings.items() if is_needed)
    detail = f"{at_size} it takes about {expected.vram_gib:.1f} GiB of VRAM and {ram}."
    return Fit("fits", f"Fits, using {needed}" if needed else "Fits", detail)
