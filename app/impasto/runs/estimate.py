"""What to expect of a run before it starts. Each figure says where it comes from."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from impasto.catalog import hub
from impasto.catalog.model_folder import ModelFolder
from impasto.catalog.sources import describe_model
from impasto.runs import history
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.overview import Glance, glance
from impasto.runs.planning import describe_work, forecast
from impasto.runs.resolve import Resolved, resolve, resolved
from impasto.settings.layers import BadSetting, Layer, build_settings, known_keys
from impasto.settings.model import Settings
from impasto_common.errors import ImpastoError
from impasto_common.progress import SILENT, Reporter
from impasto_installers.engines import NotSetUp, choose_engine

_RUNS_CONSULTED = 30


@dataclass(frozen=True)
class Figure:
    value: float | None
    basis: str


@dataclass(frozen=True, kw_only=True)
class Estimate:
    settings: Settings
    pictures: int
    # None if nothing is set up to train yet.
    device: str | None
    is_downloaded: bool
    memory_gib: Figure
    seconds: Figure


def estimate(layer: Layer, reporter: Reporter = SILENT) -> Estimate:
    check_model(layer)
    with _blaming("data.folders"):
        job, device = resolve(layer, reporter), None
    with contextlib.suppress(NotSetUp):
        device = choose_engine(job.settings.device.backend, job.settings.device.gpu).device_name
    earlier = earlier_runs(job.model, device)
    return Estimate(
        settings=job.settings,
        pictures=len({example.file for example in job.data.own}),
        device=device,
        is_downloaded=hub.is_downloaded(job.model),
        memory_gib=estimate_memory(job),
        seconds=estimate_time(job.settings, earlier),
    )


def check_model(layer: Layer) -> None:
    """Whatever is wrong with the model is raised as a fault of its setting."""
    if source := build_settings(layer).model.source:
        with _blaming("model.source"):
            describe_model(source, build_settings(layer).model)


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except BadSetting:
        raise
    except ImpastoError as error:
        named = next((known for known in known_keys() if error.cause.startswith(known)), key)
        raise BadSetting(named, error.cause, error.remedy) from error


def earlier_runs(model: ModelFolder, device: str | None) -> list[Glance]:
    """Those that trained this family on this device, newest first."""
    found = []
    for run in history.known_runs()[:_RUNS_CONSULTED]:
        seen = glance(run)
        if seen.settings and seen.seconds_per_step and device and seen.device == device:
            with contextlib.suppress(ImpastoError):
                families = {saved.about.family for saved in list_checkpoints(run)}
                if families == {model.spec.full_name}:
                    found.append(seen)
    return found


def estimate_time(settings: Settings, earlier: list[Glance]) -> Figure:
    if not earlier:
        return Figure(None, "Known after the first steps. Later runs get an estimate.")
    paces = [
        resolved(seen.seconds_per_step) * _work(settings) / _work(resolved(seen.settings))
        for seen in earlier[:3]
    ]
    return Figure(
        statistics.median(paces) * resolved(settings.train.steps),
        "From your earlier runs of this kind of model, without loading and samples.",
    )


def estimate_memory(job: Resolved) -> Figure:
    expected = forecast(describe_work(job.model.spec, job.settings, job.data), job.settings)
    needed = expected.vram_gib if expected.has_card else expected.ram_gib
    if expected.problem:
        return Figure(needed, f"It does not fit. {expected.problem}")
    if not expected.has_card:
        return Figure(needed, "Planned for the CPU, so this is RAM.")
    how = (
        f" To fit, the model takes {expected.ram_gib:.0f} GiB of RAM."
        if expected.plan.stream or expected.plan.offload
        else ""
    )
    how += " It is stored in fewer bits." if expected.plan.weights != "full" else ""
    return Figure(needed, f"Planned for your card.{how}")


def _pixels(settings: Settings) -> int:
    """On the device at once."""
    return resolved(settings.data.resolution) ** 2 * resolved(settings.train.batch_size)


def _work(settings: Settings) -> int:
    return _pixels(settings) * settings.train.accumulation * (settings.data.frames or 1)
