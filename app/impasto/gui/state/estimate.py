"""Estimates a run's steps, memory and time before it starts."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import get_args

from impasto.dataset.examples.shares import FolderShare, folder_shares, steps_per_epoch
from impasto.dataset.examples.training_set import TrainingSet, build_training_set
from impasto.dataset.examples.windows import describe_use
from impasto.models.hub import download
from impasto.models.lookup import describe_model, normalise_source, sketch_model
from impasto.models.specs import FamilySpec, spec_of_catalog_model
from impasto.planning.forecast import Forecast, describe_workload, forecast
from impasto.planning.judge_prompts import PromptKind
from impasto.planning.resolve import check_new_model, resolve, resolve_recipe
from impasto.runs.phrases import devices
from impasto.runs.starting.outlook import Outlook, outlook
from impasto.settings.fields import as_text
from impasto.settings.overrides import BadSetting, Overrides, build_settings, known_keys
from impasto.settings.resolved import RecipeSettings
from impasto.settings.schema import ModelSettings
from impasto_installers.engines import NotSetUp, choose_engine
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import SILENT, Reporter

# The plan's fields that can be forecast. The rest depend on probing the GPU at the run's start.
_FORECAST = ("recompute", "offload", "weights", "products", "stream")


class NeedsNetwork(BadSetting):
    """A catalog model is not downloaded, and the hub cannot be reached."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    settings: RecipeSettings
    family: str
    memory: Forecast
    pictures: int
    # How many of `pictures` are clips.
    clips: int
    # How much of the long ones among them is trained on, if there are any.
    long_clips: str | None = None
    # How many are held out for validation. `pictures` does not include them.
    held_out: int
    folders: list[FolderShare]
    steps_per_epoch: float
    # The keys of the settings that were not left to Impasto.
    given: frozenset[str] = frozenset()
    # The run's time, and what was chosen for it. None if the model cannot be read.
    outlook: Outlook | None = None
    # None if nothing is set up to train yet.
    device: str | None = None
    is_downloaded: bool = False
    # Why the model cannot be read. The settings are then resolved only as far as its recipe.
    unreachable: str | None = None

    @property
    def epochs(self) -> float | None:
        steps = self.settings.train.steps
        return round(steps / self.steps_per_epoch, 1) if steps else None

    @property
    def prompt_kinds(self) -> list[PromptKind]:
        """The kinds of the judge's prompts that are among the sample prompts."""
        judge, sampled = self.settings.judge, set(self.settings.sample.prompts or ())
        kinds = get_args(PromptKind)
        return [kind for kind in kinds if sampled & set(getattr(judge, f"{kind}_prompts") or ())]

    def chosen(self) -> dict[str, str]:
        """Return what each setting that was left to Impasto came to, as text for the form."""
        values = {f"{t}.{name}": value for t, table in self.settings for name, value in table}
        values["train.epochs"] = self.epochs
        if not self.memory.problem:
            plan = {f"memory.{name}": getattr(self.memory.plan, name) for name in _FORECAST}
            values |= {key: round(v, 2) if isinstance(v, float) else v for key, v in plan.items()}
            values["train.minutes"] = self.outlook and max(1, round(self.outlook.seconds / 60))
        return {
            key: f"{value:g}" if isinstance(value, float) else as_text(value)
            for key, value in values.items()
            if value is not None and key not in self.given
        }


def estimate(overrides: Overrides, reporter: Reporter = SILENT) -> Estimate:
    """Estimate a run. Raises BadSetting with the key of the field at fault."""
    given = build_settings(overrides).model_dump(exclude_unset=True, exclude_none=True)
    keys = frozenset(f"{table}.{name}" for table, values in given.items() for name in values)
    return replace(_estimate(overrides, reporter), given=keys)


def _estimate(overrides: Overrides, reporter: Reporter) -> Estimate:
    try:
        check_model(overrides)
    except NeedsNetwork as error:
        with _blaming("data.folders"):
            spec, recipe = resolve_recipe(overrides)
            data = build_training_set(recipe, spec.bucket_step, reporter, lengths=spec.clip_lengths)
        offline = _plan(recipe, data, spec, forecast(describe_workload(spec, recipe, data), recipe))
        return replace(offline, unreachable=f"{error.cause} {error.advice}")
    with _blaming("data.folders"):
        run = resolve(overrides, reporter)
    ahead = outlook(run)
    return replace(
        _plan(run.settings, run.data, run.model.spec, ahead.memory),
        outlook=ahead,
        device=_device_name(run.settings),
        is_downloaded=download.is_downloaded(run.model),
    )


def family_of(source: str) -> str:
    """Return a model's family, where there is no estimate to tell it."""
    return sketch_model(source, ModelSettings()).spec.full_name


def check_model(overrides: Overrides) -> None:
    """Check that the model can be used, and raise any problem as a BadSetting."""
    model = build_settings(overrides).model
    if not model.source:
        return
    with _blaming("model.source"):
        try:
            check_new_model(overrides)
            describe_model(model.source, model)
        except ImpastoError as error:
            spec = spec_of_catalog_model(normalise_source(model.source))
            if isinstance(error, Refused) or not spec:
                raise
            cause = "This model is not on this computer yet, and needs the network."
            advice = "It could not be reached just now: check your connection."
            raise NeedsNetwork("model.source", cause, advice) from error


def key_at_fault(error: ImpastoError) -> str | None:
    """Return the key that an error carries, or that its message starts with."""
    if isinstance(error, BadSetting):
        return error.key
    return next((key for key in known_keys() if error.cause.startswith(key)), None)


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    """Re-raise errors as BadSetting, for the key that the message starts with, or else `key`."""
    try:
        yield
    except BadSetting:
        raise
    except ImpastoError as error:
        named = key_at_fault(error) or key
        raise BadSetting(named, error.cause, error.advice, *error.actions) from error


def _plan(
    settings: RecipeSettings, data: TrainingSet, spec: FamilySpec, memory: Forecast
) -> Estimate:
    long = [clip for clip in data.clips if clip.is_long]
    return Estimate(
        settings=settings,
        family=spec.full_name,
        memory=memory,
        pictures=len({example.location for example in data.own}),
        clips=len({example.location for example in data.own if example.fps}),
        long_clips=describe_use(long) if long else None,
        held_out=len({example.file for example in data.validation}) if data.held_out else 0,
        folders=folder_shares(data, len(settings.data.folders)),
        steps_per_epoch=steps_per_epoch(settings, data),
    )


def _device_name(settings: RecipeSettings) -> str | None:
    try:
        engine = choose_engine(settings.device.backend, settings.device.first_gpu)
    except NotSetUp:
        return None
    return devices(engine.device_name, settings.device.count)
