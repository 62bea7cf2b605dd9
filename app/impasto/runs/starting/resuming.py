"""Resolves a resumed run's settings and data, and refuses changes that are unsafe mid-run."""

import math
from dataclasses import replace
from operator import attrgetter

from impasto.dataset.examples.split import EarlierSplit
from impasto.dataset.examples.training_set import TrainingSet, build_training_set
from impasto.models.habits import habits_of
from impasto.models.specs import FamilySpec, family_spec
from impasto.planning.footprint import Workload
from impasto.planning.forecast import describe_workload
from impasto.planning.length import LONGEST_TURN, even_expert_turn
from impasto.planning.plan import Mode
from impasto.planning.resolve import ResolvedRun, resolve
from impasto.runs import events
from impasto.runs.checkpoints import Checkpoint, last_checkpoint
from impasto.runs.events import EventReader
from impasto.runs.folder import RunFolder
from impasto.runs.starting import provenance
from impasto.runs.starting.relinking import require_in_place, with_folder_options
from impasto.runs.starting.world_size import (
    with_same_batches,
    with_same_data_position,
    with_torchrun_ranks,
)
from impasto.runs.state import read_state
from impasto.settings.config_file import read_config
from impasto.settings.fields import form_fields
from impasto.settings.overrides import BadSetting, Overrides, build_settings, changed, merge
from impasto.settings.resolved import ResolvedSettings
from impasto.settings.schema import NO_ADAPTER
from impasto.settings.values import as_list
from impasto_system.progress import Reporter

_AS_IT_WAS = "Leave it as it was, or start a new run."


def read_choices(run: RunFolder) -> Overrides:
    """Return what the user set for the run, or all of its settings if that was not stored."""
    return read_config(run.choices if run.choices.exists() else run.config)


def with_stored_options(run: RunFolder, changes: Overrides) -> Overrides:
    """Return `changes`, with the run's stored options added to folders given as a bare path."""
    if (given := changes.get("data", {}).get("folders")) is None:
        return changes
    stored = run.stored().get("data", {}).get("folders", [])
    return merge(changes, {"data": {"folders": with_folder_options(stored, as_list(given))}})


def resumed(run: RunFolder, changes: Overrides, reporter: Reporter) -> ResolvedRun:
    """Resolve a run for resuming. Refuse any change that would spoil what it has learned."""
    before, last, changes = run.settings(), last_checkpoint(run), with_torchrun_ranks(changes)
    require_in_place(run, changes)
    changes = _without_minutes(run, changes)
    overrides = with_same_batches(run, merge(_carried_on(run, changes, last), changes), changes)
    is_recounted = build_settings(overrides).validation.pictures != before.validation.pictures
    earlier = provenance.earlier_split(run)
    job = resolve(overrides, reporter, earlier and earlier._replace(is_recounted=is_recounted))
    if last:
        _check_same_adapter(before, job, last)
        _check_same_weights(before, job, last, reporter)
        if not run.pictures.exists():
            job = _with_first_split(run, job, last)
        _check_none_newly_held_out(before, job)
        job = _as_extended(run, before, job, changes, last.step)
    return with_same_data_position(run, job, reporter)


def _without_minutes(run: RunFolder, changes: Overrides) -> Overrides:
    """Drop the train.minutes that the run began with, which became steps, and refuse any other."""
    train = changes.get("train", {})
    if "minutes" not in train:
        return changes
    minutes = build_settings({"train": train}).train.minutes
    if minutes not in (None, build_settings(read_choices(run)).train.minutes):
        raise BadSetting(
            "train.minutes",
            "train.minutes chooses the length of a new run, and this one has its length.",
            "Set train.steps to change it.",
        )
    return changes | {"train": {name: value for name, value in train.items() if name != "minutes"}}


def _without_new_negative(stored: Overrides, last: Checkpoint) -> None:
    """Keep a run that began with no negative prompt so, or its samples could not be compared."""
    habits = habits_of(stored["model"]["source"], family_spec(last.metadata.family))
    if habits and "negative" in habits.sample:
        stored["sample"].setdefault("negative", "")


def _carried_on(run: RunFolder, changes: Overrides, last: Checkpoint | None) -> Overrides:
    """Return the run's stored settings, minus those that `changes` invalidate."""
    stored = run.stored()
    train = stored["train"]
    has_new_model = not last and "source" in changes.get("model", {})
    if last:
        # Impasto 0.1.0 trained distilled models with no adapter. Such a run goes on as it began.
        stored["model"].setdefault("training_adapter", NO_ADAPTER)
        _without_new_negative(stored, last)
    elif has_new_model and "training_adapter" not in read_choices(run).get("model", {}):
        stored["model"].pop("training_adapter", None)
    if has_new_model or "speed_lora" in changes.get("sample", {}):
        chosen_by_model = {"steps", "guidance", *(["negative"] if has_new_model else [])}
        for name in chosen_by_model - read_choices(run).get("sample", {}).keys():
            stored["sample"].pop(name, None)
    optimizer = changes.get("train", {}).get("optimizer")
    if optimizer and str(optimizer).lower() != train.get("optimizer", "adamw"):
        for name in ("learning_rate", "beta1", "beta2", "weight_decay"):
            train.pop(name, None)
    if "steps" in changes.get("train", {}) and read_state(run).status == "finished":
        # Turn early stopping off, or a run that it ended would end again at once.
        train["until"], stored["validation"]["patience"] = "steps", 0
    if last and len(last.metadata.experts) > 1 and "expert_turn" not in train:
        # Impasto 0.1.0 did not store expert_turn, but derived it like this at each start.
        interval = min(train["steps"], stored["save"]["every"] or math.inf)
        train["expert_turn"] = max(1, min(LONGEST_TURN, interval // len(last.metadata.experts)))
    return stored


def _check_same_adapter(before: ResolvedSettings, job: ResolvedRun, last: Checkpoint) -> None:
    settings, trained = job.settings, last.metadata
    fixed = [key for key, field in form_fields().items() if field.is_fixed]
    now = {"model.source": job.model.spec.full_name} | {k: attrgetter(k)(settings) for k in fixed}
    is_same_kind = before.train.kind == trained.method
    # Prefer the checkpoint's values to the config's, since the config may have been edited.
    then = {key: attrgetter(key)(before) for key in fixed} | {
        "model.source": trained.family,
        "train.method": before.train.method if is_same_kind else trained.method,
        "adapter.rank": trained.rank,
        "adapter.alpha": trained.alpha,
    }
    for key in now:
        if now[key] != then[key]:
            change = f"from {_shown(then[key])} to {_shown(now[key])}"
            cause = f"{key} cannot change {change} in the middle of a run."
            raise BadSetting(key, cause, _AS_IT_WAS)
    if settings.train.trains_text != before.train.trains_text:
        raise BadSetting(
            "train.text_learning_rate",
            "Training the text encoders cannot begin or end in the middle of a run.",
            "Start a new run, with this one's file as adapter.start.",
        )
    if settings.train.steps < last.step:
        raise BadSetting(
            "train.steps",
            f"The run is already at step {last.step}, past train.steps.",
            "Raise train.steps, or export an earlier checkpoint.",
        )


def _shown(value: object) -> str:
    return ", ".join(map(str, as_list(value or "none")))


def _check_same_weights(
    before: ResolvedSettings, job: ResolvedRun, last: Checkpoint, reporter: Reporter
) -> None:
    reporter.progress("Checking the model")
    then = last.metadata.base_weights
    if not then and job.settings.model != before.model:
        then = provenance.weights_if_there(before.model)
    if then:
        provenance.check_weights(then, provenance.weights_of(job.model, job.settings))


def _with_first_split(run: RunFolder, job: ResolvedRun, last: Checkpoint) -> ResolvedRun:
    """Recover a 0.1.0 run's held-out pictures from its notices, their only record."""
    basis = provenance.loss_basis(run.settings(), job.data, last.metadata.prediction)
    if basis == last.metadata.data_fingerprint:
        return job
    notices = (e.message for e in EventReader(run.events).read() if isinstance(e, events.Notice))
    namings = [f"{text.partition(':')[2]}," for text in notices if text.startswith("Held out of")]
    held_out = frozenset(
        example.digest
        for example in (*job.data.withheld, *job.data.own)
        if namings
        and all(any(f" {example.file.name}{end}" in text for end in ",.; ") for text in namings)
    )
    earlier = EarlierSplit(held_out, trained=frozenset(), is_recounted=True)
    data = build_training_set(
        job.settings,
        job.model.spec.bucket_step,
        earlier=earlier,
        lengths=job.model.spec.clip_lengths,
    )
    return replace(job, data=data)


def _check_none_newly_held_out(before: ResolvedSettings, job: ResolvedRun) -> None:
    asked = job.settings.validation.pictures
    held = len(job.data.validation) if job.data.held_out else 0
    if asked and asked != before.validation.pictures and asked > held:
        raise BadSetting(
            "validation.pictures",
            f"validation.pictures cannot grow from {held} in the middle of a run: the model has "
            "already been trained on the other pictures.",
            _AS_IT_WAS,
        )


def _as_extended(
    run: RunFolder, before: ResolvedSettings, job: ResolvedRun, changes: Overrides, step: int
) -> ResolvedRun:
    """Record where a run is extended: a decayed LR warms up again there, and expert turns reset."""
    then, now = before.train, job.settings.train
    added = now.steps - step
    has_ended_early = read_state(run).status == "finished" and now.steps != then.steps
    if added <= 0 or not (now.steps > then.steps or has_ended_early):
        return job
    extension: Overrides = {}
    takes_turns = now.expert_turn and now.revision > 1
    if (takes_turns or now.schedule != "constant") and then.extended_at != step:
        extension = {"extended_at": step, "extended_from": then.steps}
    if takes_turns and "expert_turn" not in merge(read_choices(run), changes).get("train", {}):
        extension["expert_turn"] = even_expert_turn(job.model.spec, added)
    return replace(job, settings=changed(job.settings, {"train": extension}))


def remaining_workload(
    run: RunFolder, spec: FamilySpec, settings: ResolvedSettings, data: TrainingSet
) -> Workload:
    """Describe the remaining steps for planning, with the quantization used so far."""
    workload = describe_workload(spec, settings, data)
    done = last.step if (last := last_checkpoint(run)) else 0
    plan = read_state(run).plan if done else {}
    return replace(
        workload,
        batches=max(1, workload.batches - done * settings.train.accumulation),
        weights_so_far=Mode.of(plan) if "products" in plan else None,
    )
