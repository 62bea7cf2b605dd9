"""A run's length, and the intervals that follow from it: by its pictures, or by the time given."""

import bisect
import math
from operator import attrgetter

from impasto.dataset.examples.shares import steps_per_epoch
from impasto.dataset.examples.training_set import TrainingSet
from impasto.models.folder import ModelFolder
from impasto.models.specs import FamilySpec
from impasto.planning.duration import Pace, PaceModel
from impasto.planning.forecast import Forecast, describe_workload, forecast, with_stored_dtypes
from impasto.planning.judge_prompts import steps_between_judgements
from impasto.planning.quality import QUALITIES, small_copy_options
from impasto.settings.overrides import Overrides, changed, from_keys, merge
from impasto.settings.resolved import RecipeSettings, ResolvedSettings
from impasto.settings.schema import INTERVALS, Settings

# No run is made longer than this many times the usual: not by train.until, nor by train.minutes.
LONGEST_FACTOR = 4
# A change of expert reads a model from the disk, so turns are long.
LONGEST_TURN = 50
# Where time is short, a run pauses less often, until its pauses take no more than this share.
_MOST_PAUSED = 0.3
_FEWER_ROUNDS = (5, 3, 2, 1)
_STEP_UNIT = 10


def usual_steps(
    settings: RecipeSettings, spec: FamilySpec, data: TrainingSet, factor: float = 1
) -> int:
    """Return the steps that these pictures usually need, times `factor`: an epoch at least."""
    train, batch_size = settings.train, settings.train.batch_size * settings.device.replicas
    # A larger dataset needs more steps, but fewer epochs. Repeats only weigh the folders.
    # A slider learns one direction, however many pictures show it.
    size = 1 if train.method == "slider" else len(data.own)
    steps = factor * spec.step_budget * math.sqrt(size / (batch_size * train.accumulation))
    # Prior examples take every other batch.
    steps *= 1 if len(data.own) == len(data.train) else 2
    # Each expert learns only in its own turns.
    steps *= len(spec.components.experts) or 1
    unit = 100 if steps >= 500 else 10
    return unit * max(1, round(steps / unit), math.ceil(steps_per_epoch(settings, data) / unit))


def steps_for_quality(settings: RecipeSettings, spec: FamilySpec, data: TrainingSet) -> int:
    return usual_steps(settings, spec, data, QUALITIES[settings.train.quality].length)


def length_settings(recipe: RecipeSettings, spec: FamilySpec, data: TrainingSet) -> Overrides:
    """Return train.steps and its intervals, without regard to train.minutes."""
    train, rounds = recipe.train, QUALITIES[recipe.train.quality].rounds
    epoch = steps_per_epoch(recipe, data)
    steps = expected = train.steps or math.ceil((train.epochs or 0) * epoch)
    if not steps:
        expected = steps_for_quality(recipe, spec, data)
        steps = LONGEST_FACTOR * expected if train.until == "good" else expected
    by_epoch = _epochs_as_steps(recipe, epoch)
    return merge(
        by_epoch, _with_intervals(changed(recipe, by_epoch), spec, steps, expected, rounds)
    )


def fit_to_minutes(
    recipe: RecipeSettings,
    settings: ResolvedSettings,
    model: ModelFolder,
    data: TrainingSet,
    vram_gib: float | None = None,
    ram_gib: float | None = None,
) -> ResolvedSettings:
    """Choose small copies and a length by the speed of this machine, or of a card of `vram_gib`.

    Pictures shrink only as far as it takes to fit the steps that the quality usually has.
    """
    spec, wanted = model.spec, steps_for_quality(settings, model.spec, data)

    def fitted(start: ResolvedSettings, timing: PaceModel) -> ResolvedSettings:
        return fit_length(recipe, start, spec, data, timing.pace(start))

    # The plan depends on the length, since a short run does not repay compiling.
    _, timing = expected_plan(settings, model, data, vram_gib, ram_gib)
    _, timing = expected_plan(fitted(settings, timing), model, data, vram_gib, ram_gib)
    for option in small_copy_options(recipe, data):
        chosen = fitted(changed(settings, option), timing)
        if chosen.train.steps >= wanted:
            break
    return chosen


def fit_length(
    given: Settings, settings: ResolvedSettings, spec: FamilySpec, data: TrainingSet, pace: Pace
) -> ResolvedSettings:
    """Return `settings` with the most steps that end within the `given` train.minutes.

    The intervals that `given` leaves open follow. If no length fits, the shortest is taken.
    """
    seconds, usual = 60 * (given.train.minutes or 0), steps_for_quality(settings, spec, data)
    given = changed(given, _epochs_as_steps(given, steps_per_epoch(settings, data)))
    # A run that ends by its verdict needs one before its end.
    is_a_limit = settings.train.until == "good"

    def longest(rounds: int) -> ResolvedSettings:
        def of_length(steps: int) -> ResolvedSettings:
            expected = min(steps, usual) if is_a_limit else steps
            return changed(settings, _with_intervals(given, spec, steps, expected, rounds))

        def is_too_long(steps: int) -> bool:
            return pace.run_seconds(of_length(steps)) > seconds

        least = steps_between_judgements(of_length(_STEP_UNIT)) if is_a_limit else 0
        first = (least // _STEP_UNIT + 1) * _STEP_UNIT
        lengths = range(first, max(first, LONGEST_FACTOR * usual) + 1, _STEP_UNIT)
        return of_length(lengths[max(0, bisect.bisect(lengths, False, key=is_too_long) - 1)])

    most, fewest = QUALITIES[settings.train.quality].rounds, 2 if is_a_limit else 1
    for rounds in (most, *(fewer for fewer in _FEWER_ROUNDS if fewest <= fewer < most)):
        if pace.pause_seconds(chosen := longest(rounds)) <= _MOST_PAUSED * seconds:
            break
    return chosen


def expected_plan(
    settings: ResolvedSettings,
    model: ModelFolder,
    data: TrainingSet,
    vram_gib: float | None = None,
    ram_gib: float | None = None,
) -> tuple[Forecast, PaceModel]:
    """Forecast a run's memory plan, and model its pace with that plan."""
    workload = with_stored_dtypes(describe_workload(model.spec, settings, data), model)
    expected = forecast(workload, settings, vram_gib, ram_gib)
    return expected, PaceModel(model, data, expected.plan, expected.device)


def even_expert_turn(spec: FamilySpec, steps: int) -> int | None:
    """Return the steps per expert's turn: the most that gives each about an equal share."""
    if (count := len(spec.components.experts)) < 2:
        return None
    rounds = math.ceil(steps / (count * LONGEST_TURN))
    return math.ceil(steps / (count * rounds))


def _epochs_as_steps(given: Settings, epoch: float) -> Overrides:
    """Return the intervals that are given in epochs of `epoch` steps, each to the nearest step."""
    epochs = {key: attrgetter(f"{key}_epochs")(given) for key in INTERVALS}
    return from_keys({key: max(1, round(count * epoch)) for key, count in epochs.items() if count})


def _with_intervals(
    given: Settings, spec: FamilySpec, steps: int, expected: int, rounds: int
) -> Overrides:
    """Return `steps`, and the intervals that `given` leaves open, for a run of `expected` steps."""
    save_every = math.ceil(expected / rounds) if given.save.every is None else given.save.every
    values = {
        "train.warmup_steps": min(100, expected // 20),
        "train.expert_turn": even_expert_turn(spec, expected),
        "save.every": save_every,
        "validation.every": save_every,
        "sample.every": save_every or expected,
    }
    left_open = {key: value for key, value in values.items() if attrgetter(key)(given) is None}
    return merge(from_keys(left_open), {"train": {"steps": steps}})
