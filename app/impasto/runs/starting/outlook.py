"""Says in plain words what was chosen for a new run, and how long it will take."""

from dataclasses import dataclass

from impasto.dataset.examples.training_set import TrainingSet
from impasto.models.specs import FamilySpec
from impasto.planning.duration import Basis, Pace
from impasto.planning.forecast import Forecast
from impasto.planning.length import LONGEST_FACTOR, expected_plan, steps_for_quality, usual_steps
from impasto.planning.quality import QUALITIES, shrinks_any
from impasto.planning.resolve import ResolvedRun
from impasto.runs.phrases import duration
from impasto.settings.resolved import ResolvedSettings
from impasto.settings.schema import Settings

# With a smaller share of the usual steps, a run is unlikely to learn its subject.
_LEAST_USEFUL = 0.25
_BASES: dict[Basis, str] = {
    "guess": "A rough guess, since this device's speed has not been measured yet.",
    "card": "From your card's measured speed.",
    "runs": "From your earlier runs of this kind of model.",
}


@dataclass(frozen=True, kw_only=True)
class Outlook:
    memory: Forecast
    # The whole run, without downloads. With train.until it is the most that the run can take.
    seconds: float
    is_a_limit: bool
    basis: Basis
    # What the quality and the minutes came to.
    choice: str
    # Why the time that was given is too short, if it is.
    shortfall: str | None

    @property
    def time(self) -> str:
        return f"{'Up to' if self.is_a_limit else 'About'} {duration(self.seconds)}"

    @property
    def grounds(self) -> str:
        return _BASES[self.basis]

    def sentences(self) -> list[str]:
        time = f"{self.time} in all, with loading and samples. {self.grounds}"
        return [self.choice, time, *filter(None, [self.shortfall])]


def outlook(
    job: ResolvedRun, vram_gib: float | None = None, ram_gib: float | None = None
) -> Outlook:
    """Look ahead at a new run on this machine, or on a recent card of `vram_gib`."""
    given, settings, spec, data = job.given, job.settings, job.model.spec, job.data
    memory, timing = expected_plan(settings, job.model, data, vram_gib, ram_gib)
    pace = timing.pace(settings)
    return Outlook(
        memory=memory,
        seconds=pace.run_seconds(settings),
        is_a_limit=settings.train.until == "good",
        basis=timing.basis,
        choice=describe_choice(given, settings, spec, data),
        shortfall=describe_shortfall(given, settings, spec, data, pace),
    )


def describe_choice(
    given: Settings, settings: ResolvedSettings, spec: FamilySpec, data: TrainingSet
) -> str:
    """Say what train.quality and train.minutes came to, and why if that is not what they offer."""
    train, sizes, level = settings.train, settings.data, QUALITIES[settings.train.quality]
    steps = f"{'up to ' if train.until == 'good' else ''}{train.steps:,} steps"
    if given.train.steps or given.train.epochs:
        steps += ", as you set" + (f" in place of {level.title}'s own" if level.length != 1 else "")
    elif minutes := given.train.minutes:
        is_longest = train.steps >= LONGEST_FACTOR * steps_for_quality(settings, spec, data)
        steps += ", since more would not help" if is_longest else f" for {minutes:g} min"
    if shrinks_any(data, sizes.small_resolution):
        return (
            f"{level.title}: {steps}. The noisiest {100 * (sizes.small_share or 0):.0f} % use "
            f"{sizes.small_resolution} px copies of the pictures, and the rest their full size."
        )
    is_wanted = sizes.small_resolution or (level.shrinking[0] and sizes.small_resolution is None)
    why = ", as the pictures are too small to shrink" if is_wanted and not data.is_drawn else ""
    return f"{level.title}: {steps}. All are at full size{why}."


def describe_shortfall(
    given: Settings, settings: ResolvedSettings, spec: FamilySpec, data: TrainingSet, pace: Pace
) -> str | None:
    """Say so if train.minutes is too short to learn much, or even for the shortest run."""
    if not (minutes := given.train.minutes):
        return None
    steps, usual = settings.train.steps, usual_steps(settings, spec, data)
    seconds, said = pace.run_seconds(settings), []
    if seconds > 60 * minutes:
        said.append(f"Even the shortest run takes about {duration(seconds)}.")
    if steps < _LEAST_USEFUL * usual:
        enough = duration(seconds + (usual - steps) * pace.step)
        said.append(
            f"{steps:,} steps are too few to learn much: these pictures usually need {usual:,}, "
            f"which take about {enough}."
        )
    return " ".join([f"{minutes:g} min looks too short.", *said]) if said else None
