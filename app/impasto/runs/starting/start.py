"""Goes from settings to a running engine. All validation happens before anything is written."""

import contextlib
import sys
from operator import attrgetter
from pathlib import Path

from impasto.planning.judge_prompts import CLOSE_ROUNDS, why_not_judged
from impasto.planning.resolve import ResolvedRun, check_new_model, resolve
from impasto.runs import history
from impasto.runs.folder import RunFolder, file_name, unused_folder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.results import keep_earlier_results
from impasto.runs.processes.launch import (
    Assignment,
    claimed,
    launch,
    require_idle,
    require_unqueued,
)
from impasto.runs.processes.ranks import EngineFinder, find_ranks
from impasto.runs.starting import provenance
from impasto.runs.starting.occupancy import check_run_folder, planned_results
from impasto.runs.starting.outlook import outlook
from impasto.runs.starting.relinking import require_in_place
from impasto.runs.starting.resuming import read_choices, resumed, with_stored_options
from impasto.runs.starting.world_size import with_torchrun_ranks
from impasto.runs.state import RunWatcher, read_state, watch
from impasto.settings.config_file import require_known_config, write_config
from impasto.settings.overrides import Overrides, build_settings, from_keys, merge, require_unicode
from impasto.settings.paths import PATH_KEYS
from impasto.settings.presets import write_preset
from impasto.settings.schema import Settings
from impasto_installers.engines import choose_engine
from impasto_system.bundle import bundle_folder
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import WriteFailed, write_atomically
from impasto_system.home import data_folder
from impasto_system.progress import SILENT, Reporter


def start_training(
    run: RunFolder,
    overrides: Overrides,
    *,
    resume: bool = False,
    allow_missing: bool = False,
    owner: int | None = None,
    find_engine: EngineFinder = choose_engine,
    reporter: Reporter = SILENT,
) -> RunWatcher:
    """Start a run, or with `resume` continue one, in which case `overrides` holds only changes.

    `allow_missing` is the user's consent to go on though many of the run's pictures are gone.
    The run pauses when the process `owner` ends.
    """
    require_idle(run, reporter)
    require_unqueued(run, unless_held=resume)
    if run.exists():
        # Refuse a later release's run, even to start over: its checkpoints may be unreadable here.
        read_state(run)
        require_known_config(run.config)
    elif resume and not overrides.get("model"):
        RunFolder.open(run.path)
    if is_resumed := resume and run.exists():
        changes = with_stored_options(run, overrides)
        choices, job = merge(read_choices(run), changes), resumed(run, changes, reporter)
    else:
        choices, job = overrides, resolve_new(run, overrides, reporter)
    require_unicode(job.settings)
    check_run_folder(run, job, is_resumed)
    if is_resumed and _has_nothing_to_do(run, job):
        reporter.notice("The run has already finished. Raise train.steps to train it longer.")
        return watch(run)
    watcher = start_resolved(
        run,
        job,
        choices,
        find_engine,
        reporter,
        is_resumed=is_resumed,
        allow_missing=allow_missing,
        owner=owner,
    )
    if not is_resumed:
        # After the launch, so that the engine need not wait. It reports a plan's problems itself.
        with contextlib.suppress(ImpastoError):
            for sentence in outlook(job).sentences():
                reporter.notice(sentence)
    return watcher


def start_resolved(
    run: RunFolder,
    job: ResolvedRun,
    choices: Overrides,
    find_engine: EngineFinder,
    reporter: Reporter = SILENT,
    *,
    is_resumed: bool = False,
    allow_missing: bool = False,
    owner: int | None = None,
) -> RunWatcher:
    """Write the folder of a run whose settings have passed their checks, and start its engine."""
    pictures = provenance.pictures_of(job.settings, job.data)
    news = provenance.check_pictures(run, pictures, allow_missing) if is_resumed else None
    engine, ranks = find_ranks(job.settings.device, find_engine)
    with claimed(run, reporter):
        # Finding an engine can mean installing one, and the folder may have been taken meanwhile.
        check_run_folder(run, job, is_resumed)
        history.remember(run)
        try:
            if is_resumed:
                keep_earlier_results(run)
            else:
                write_atomically(run.events, b"")
            write_settings(run, job, choices)
            provenance.write_pictures(run, pictures)
        except WriteFailed as error:
            raise Refused(error.cause, error.advice, *error.actions) from error
        return launch(run, engine, Assignment(owner=owner, news=news), ranks)


def start_sampling(
    run: RunFolder,
    checkpoint: str = "last",
    prompts: tuple[str, ...] = (),
    *,
    owner: int | None = None,
    reporter: Reporter = SILENT,
) -> RunWatcher:
    """Draw samples from a checkpoint of a run that is not running."""
    settings = run.settings()
    require_unqueued(run)
    find_checkpoint(run, checkpoint)
    require_in_place(run, {}, ("model", "sample"))
    if prompts and settings.sample.prompts is None:
        raise Refused("This run's model reads no text.", "Draw the samples without a prompt.")
    engine = choose_engine(settings.device.backend, settings.device.first_gpu)
    assignment = Assignment(task="sample", owner=owner, checkpoint=checkpoint, prompts=prompts)
    with claimed(run, reporter):
        return launch(run, engine, assignment)


def start_judging(
    run: RunFolder, rounds: int | None = None, *, owner: int | None = None, reporter: Reporter
) -> RunWatcher:
    """Judge a run that is not running, on more pictures than were drawn during training."""
    require_idle(run, reporter)
    require_unqueued(run)
    find_checkpoint(run)
    require_in_place(run, {})
    job = resolve(run.stored(), reporter, provenance.earlier_split(run))
    settings = job.settings
    if why := why_not_judged(settings, job.model.spec, job.data):
        raise Refused(why, f"Look at its samples in {run.samples}.")
    rounds = rounds or max(CLOSE_ROUNDS, settings.judge.rounds or 0)
    judge = settings.judge.model_copy(update={"rounds": rounds})
    pictures = provenance.pictures_of(settings, job.data)
    news = provenance.check_pictures(run, pictures, allow_missing=True)
    engine = choose_engine(settings.device.backend, settings.device.first_gpu)
    with claimed(run, reporter):
        keep_earlier_results(run)
        return launch(run, engine, Assignment(task="judge", owner=owner, judge=judge, news=news))


def terminal_run(given: Path | None, name: str) -> RunFolder:
    """Return the folder that was given, or else a new one in ./runs."""
    if given:
        return RunFolder.at(given)
    program_folder = Path(sys.executable).resolve().parent
    # Keep runs out of a bundled install's own folder, which an update deletes.
    is_in_bundle = bundle_folder() and Path.cwd().resolve().is_relative_to(program_folder)
    return unused_folder(data_folder() / "runs" if is_in_bundle else Path("runs"), name)


def suggested_name(overrides: Overrides, project_name: str | None = None) -> str:
    """Name a new run after its adapter, its project, or else its first folder of pictures."""
    settings = build_settings(overrides)
    folders = [folder.path.absolute().name for folder in settings.data.folders]
    plain = "slider" if settings.train.method == "slider" else "lora"
    return settings.save.name or project_name or next(iter(folders), plain)


def write_settings(run: RunFolder, job: ResolvedRun, choices: Overrides) -> None:
    """Store a run's settings, and which of them the user chose."""
    write_config(run.config, job.settings)
    write_preset(run.choices, _with_resolved_paths(choices, job.settings))


def resolve_new(run: RunFolder, overrides: Overrides, reporter: Reporter) -> ResolvedRun:
    """Resolve the settings of a run that has not trained yet. It writes nothing."""
    check_new_model(overrides)
    named = {"save": {"name": file_name(run.path.name)}}
    # The config may be a copy from an extended run, so clear that run's state.
    unextended = {"train": {"extended_at": 0, "extended_from": 0}}
    return resolve(merge(named, with_torchrun_ranks(overrides), unextended), reporter)


def _with_resolved_paths(choices: Overrides, settings: Settings) -> Overrides:
    """Store resolved paths, since a relative one would be read from the run folder later."""
    given = build_settings(choices)
    paths = {key: attrgetter(key)(settings) for key in PATH_KEYS if attrgetter(key)(given)}
    return merge(choices, from_keys(paths))


def _has_nothing_to_do(run: RunFolder, job: ResolvedRun) -> bool:
    """Tell whether the run has finished with these very settings, and its result is there."""
    # Under torchrun the other ranks are waiting, and only an engine can release them.
    if job.settings.device.ranks or not all(map(Path.exists, planned_results(run, job, ""))):
        return False
    stored, state = run.settings(), read_state(run)
    # A run of 0.1.0 lacks the settings that came later.
    ignored: Overrides = {"judge": True, "noise": {"mix"}} if stored.noise.mix is None else {}
    is_same = job.settings.model_dump(exclude=ignored) == stored.model_dump(exclude=ignored)
    return is_same and state.ended is not None and state.ended.outcome == state.status == "finished"
