"""What Draft, Standard and Finest mean: the run's length, and which steps use small pictures."""

from dataclasses import dataclass

from impasto.dataset.examples.buckets import SMALL_COPY_STEP
from impasto.dataset.examples.training_set import TrainingSet, small_copy
from impasto.settings.noise import TIMESTEPS
from impasto.settings.overrides import Overrides
from impasto.settings.schema import Quality, Settings

# Models know little of smaller pictures, and a step on one takes hardly less time.
_LEAST_SIDE = 384


@dataclass(frozen=True)
class Shrinking:
    # The small copy's side, as a share of the resolution.
    side: float
    # The share of the steps that use it.
    steps: float


@dataclass(frozen=True, kw_only=True)
class QualityLevel:
    title: str
    summary: str
    # Multiplies the usual number of steps.
    length: float = 1
    # How many times the run saves, validates and draws samples after its start.
    rounds: int = 10
    # The first is the default. train.minutes moves on to the next while the time is too short.
    shrinking: tuple[Shrinking | None, ...] = (None,)


_MILD, _STRONG = Shrinking(side=0.75, steps=0.5), Shrinking(side=0.5, steps=0.75)
QUALITIES: dict[Quality, QualityLevel] = {
    "draft": QualityLevel(
        title="Draft",
        summary="A quick look: half the steps, most of them on smaller pictures.",
        length=0.5,
        rounds=5,
        shrinking=(_STRONG,),
    ),
    "standard": QualityLevel(
        title="Standard",
        summary="The usual steps at full size. With little time, noisy steps use smaller pictures.",
        shrinking=(None, _MILD),
    ),
    "finest": QualityLevel(
        title="Finest", summary="Twice the steps, and always at full size.", length=2
    ),
}


def small_copy_options(settings: Settings, data: TrainingSet) -> list[Overrides]:
    """List the small copies that the run's quality allows, the default first. {} is no change."""
    given = settings.data
    if given.small_resolution is not None:
        share = given.small_share or _STRONG.steps
        return [{"data": {"small_share": share}} if given.small_resolution else {}]
    if settings.noise.max_timestep < TIMESTEPS:
        # The noisiest steps that are left may have too little noise to hide the lost detail.
        return [{}]
    options: list[Overrides] = []
    for shrinking in QUALITIES[settings.train.quality].shrinking:
        if shrinking is None:
            # A share that is set asks for copies, which a quality makes only if time is short.
            options += [] if given.small_share and settings.train.minutes else [{}]
            continue
        steps = round(shrinking.side * (given.resolution or 0) / SMALL_COPY_STEP)
        side = max(_LEAST_SIDE, steps * SMALL_COPY_STEP)
        if shrinks_any(data, side):
            share = given.small_share or shrinking.steps
            options.append({"data": {"small_resolution": side, "small_share": share}})
    return options or [{}]


def shrinks_any(data: TrainingSet, resolution: int | None) -> bool:
    return any(small_copy(example, resolution) is not example for example in data.train)
