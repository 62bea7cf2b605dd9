"""What to expect of a run before it starts. Each figure says where it comes from."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from impasto.dataset.examples.training_set import TrainingSet, build_training_set
from impasto.models.folder import ModelFolder
from impasto.models.hub import download
from impasto.models.lookup import describe_model, normalise_source
from impasto.models.specs import spec_of_catalog_model
from impasto.planning.footprint import Workload
from impasto.planning.forecast import as_stored, describe_workload, forecast
from impasto.planning.plan import Plan
from impasto.planning.resolve import ResolvedRun, check_new_model, resolve, resolve_recipe
from impasto.runs import history
from impasto.runs.checkpoints import read_checkpoints
from impasto.runs.phrases import devices
from impasto.runs.summary import RunSummary, summarise_run
from impasto.settings.fields import as_text
from impasto.settings.overrides import (
    BadSetting,
    Overrides,
    build_settings,
    known_keys,
)
from impasto.settings.resolved import (
    RecipeSettings,
    ResolvedSettings,
)
from impasto_installers.engines import NotSetUp, choose_engine
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import SILENT, Reporter

_RUNS_CONSULTED = 30
# The rest of a plan depends on tests of the card, when the run starts.
_FORECAST = ("recompute", "offload", "weights", "products", "stream")


class NeedsNetwork(BadSetting):
    """A catalog model that is not here, and cannot be fetched just now."""


@dataclass(frozen=True)
class Figure:
    value: float | None
    basis: str
    # The basis is then the refusal, and there is no value.
    is_refused: bool = False
    notices: tuple[str, ...] = ()
    # That a figure of memory is for.
    plan: Plan | None = None


@dataclass(frozen=True, kw_only=True)
class Estimate:
    settings: RecipeSettings
    pictures: int
    # None if nothing is set up to train yet.
    device: str | None
    is_downloaded: bool
    memory_gib: Figure
    seconds: Figure
    # How many of `pictures` are clips.
    clips: int = 0
    family: str = ""
    # Why the model cannot be read. The settings are then resolved only as far as its recipe.
    unreachable: str | None = None
    # For validation, besides `pictures`.
    held_out: int = 0

    def chosen(self) -> dict[str, str]:
        """The value that each setting will have, where that is known, as it would be typed."""
        values = {f"{t}.{name}": value for t, table in self.settings for name, value in table}
        if plan := self.memory_gib.plan:
            values |= {f"memory.{name}": getattr(plan, name) for name in _FORECAST}
        return {
            key: f"{value:.4g}" if isinstance(value, float) else as_text(value)
            for key, value in values.items()
            if value is not None
        }


_UNTIMED = Figure(None, "Known after the first steps. Later runs get an estimate.")


def estimate(layer: Overrides, reporter: Reporter = SILENT) -> Estimate:
    try:
        check_model(layer)
    except NeedsNetwork as error:
        return _from_recipe(layer, str(error), reporter)
    with _blaming("data.folders"):
        job, device = resolve(layer, reporter), None
    with contextlib.suppress(NotSetUp):
        chosen = job.settings.device
        device = devices(choose_engine(chosen.backend, chosen.first_gpu).device_name, chosen.count)
    earlier = earlier_runs(job.model, device)
    return Estimate(
        settings=job.settings,
        pictures=len({example.file for example in job.data.own}),
        device=device,
        is_downloaded=download.is_downloaded(job.model),
        memory_gib=estimate_memory(job),
        seconds=estimate_time(job.settings, earlier),
        clips=_count_clips(job.data),
        family=job.model.spec.full_name,
        held_out=_count_held_out(job.data),
    )


def _from_recipe(layer: Overrides, unreachable: str, reporter: Reporter) -> Estimate:
    with _blaming("data.folders"):
        spec, settings = resolve_recipe(layer)
        data = build_training_set(settings, spec.bucket_step, reporter)
    return Estimate(
        settings=settings,
        pictures=len({example.file for example in data.own}),
        device=None,
        is_downloaded=False,
        memory_gib=_plan_memory(describe_workload(spec, settings, data), settings),
        seconds=_UNTIMED,
        clips=_count_clips(data),
        family=spec.full_name,
        unreachable=unreachable,
        held_out=_count_held_out(data),
    )


def _count_clips(data: TrainingSet) -> int:
    return len({example.file for example in data.own if example.fps})


def _count_held_out(data: TrainingSet) -> int:
    return len({example.file for example in data.validation}) if data.held_out else 0


def check_model(layer: Overrides) -> None:
    """Whatever is wrong with the model is raised as a fault of its setting."""
    if source := build_settings(layer).model.source:
        with _blaming("model.source"):
            try:
                check_new_model(layer)
                describe_model(source, build_settings(layer).model)
            except ImpastoError as error:
                spec = spec_of_catalog_model(normalise_source(source))
                if isinstance(error, Refused) or not spec:
                    raise
                cause = "This model is not on this computer yet, and needs the network."
                remedy = "It could not be reached just now: check your connection."
                raise NeedsNetwork("model.source", cause, remedy) from error


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except BadSetting:
        raise
    except ImpastoError as error:
        named = next((known for known in known_keys() if error.cause.startswith(known)), key)
        raise BadSetting(named, error.cause, error.remedy) from error


def earlier_runs(model: ModelFolder, device: str | None) -> list[RunSummary]:
    """Those that trained this family on this device, newest first."""
    found = []
    for run in history.known_runs()[:_RUNS_CONSULTED]:
        seen = summarise_run(run)
        if seen.settings and seen.seconds_per_step and device and seen.device == device:
            with contextlib.suppress(ImpastoError):
                saved = next(read_checkpoints(run), None)
                if saved and saved.about.family == model.spec.full_name:
                    found.append(seen)
    return found


def estimate_time(settings: ResolvedSettings, earlier: list[RunSummary]) -> Figure:
    if not earlier:
        return _UNTIMED
    paces = [
        seen.seconds_per_step * _work(settings) / _work(seen.settings)
        for seen in earlier[:3]
        if seen.settings and seen.seconds_per_step
    ]
    return Figure(
        statistics.median(paces) * settings.train.steps,
        "From your earlier runs of this kind of model, without loading and samples.",
    )


def estimate_memory(job: ResolvedRun) -> Figure:
    work = describe_workload(job.model.spec, job.settings, job.data)
    return _plan_memory(as_stored(work, job.model), job.settings)


def _plan_memory(work: Workload, settings: RecipeSettings) -> Figure:
    expected = forecast(work, settings)
    needed = expected.vram_gib if expected.has_card else expected.ram_gib
    if expected.problem:
        return Figure(None, str(expected.problem), is_refused=True)
    if not expected.has_card:
        return Figure(
            needed,
            "Planned for the CPU, so this is RAM.",
            notices=expected.notices,
            plan=expected.plan,
        )
    how = (
        f" To fit, the model takes {expected.ram_gib:.0f} GiB of RAM."
        if expected.plan.stream or expected.plan.offload
        else ""
    )
    how += " It is stored in fewer bits." if expected.plan.weights != "full" else ""
    return Figure(
        needed, f"Planned for your card.{how}", notices=expected.notices, plan=expected.plan
    )


def _pixels(settings: RecipeSettings) -> int:
    """On the device at once."""
    return settings.data.resolution**2 * settings.train.batch_size


def _work(settings: RecipeSettings) -> int:
    return _pixels(settings) * settings.train.accumulation * (settings.data.frames or 1)
