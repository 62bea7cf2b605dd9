"""From settings to a running engine. Whatever is refused is refused before anything is written."""

import sys
from pathlib import Path

from impasto.planning.judge_prompts import CLOSE_ROUNDS, why_not_judged
from impasto.planning.resolve import ResolvedRun, check_new_model, resolve
from impasto.runs import history
from impasto.runs.folder import RunFolder, file_name
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import adapter_name
from impasto.runs.outputs.results import keep_earlier_results, result_files
from impasto.runs.processes.launch import Assignment, claimed, launch, require_idle
from impasto.runs.processes.ranks import EngineFinder as EngineFinder
from impasto.runs.processes.ranks import find_ranks
from impasto.runs.starting import provenance
from impasto.runs.starting.occupancy import check_run_folder
from impasto.runs.starting.relinking import PATH_KEYS, require_in_place
from impasto.runs.starting.resuming import read_choices, resumed, with_stored_options
from impasto.runs.starting.world_size import as_started
from impasto.runs.state import RunWatcher, read_state
from impasto.settings.config_file import require_known_config, write_config
from impasto.settings.overrides import Overrides, build_settings, merge, require_unicode
from impasto.settings.presets import write_preset
from impasto.settings.schema import Settings
from impasto_installers.engines import choose_engine
from impasto_system.bundle import bundle_folder
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed, write_atomically
from impasto_system.home import data_folder
from impasto_system.progress import SILENT, Reporter


def start_training(
    run: RunFolder,
    layer: Overrides,
    *,
    resume: bool = False,
    allow_missing: bool = False,
    owner: int | None = None,
    find_engine: EngineFinder = choose_engine,
    reporter: Reporter = SILENT,
) -> RunWatcher:
    """With `resume`, `layer` holds only what changes.

    `allow_missing` is the user's consent to go on though many of the run's pictures are gone.
    """
    require_idle(run, reporter)
    _check_format(run)
    if is_resumed := resume and run.exists():
        changes = with_stored_options(run, layer)
        choices = merge(read_choices(run), changes)
        job = resumed(run, as_started(changes), reporter)
    else:
        if resume and not layer.get("model"):
            RunFolder.open(run.path)
        choices, named = layer, {"save": {"name": file_name(run.path.name)}}
        check_new_model(layer)
        # The config of a run that was made longer may be the pattern for this one.
        anew = {"train": {"extended_at": 0, "extended_from": 0}}
        job = resolve(merge(named, as_started(layer), anew), reporter)
    require_unicode(job.settings)
    check_run_folder(run, job, is_resumed)
    pictures = provenance.pictures_of(job.settings, job.data)
    # torchrun's other ranks are waiting, and only an engine can tell them.
    if is_resumed and not job.settings.device.ranks and (done := _nothing_left_to_do(run, job)):
        change = f"train.steps={2 * done.state.step}"
        longer = f"{run.command_line('resume')} --set {change}"
        reporter.notice(f"The run has already finished. `{longer}` trains it longer.")
        return done
    news = provenance.check_pictures(run, pictures, allow_missing) if is_resumed else None
    engine, ranks = find_ranks(job.settings.device, find_engine)
    with claimed(run, reporter):
        check_run_folder(run, job, is_resumed)
        history.remember(run)
        try:
            if is_resumed:
                keep_earlier_results(run)
            else:
                write_atomically(run.events, b"")
            write_config(run.config, job.settings)
            write_preset(run.choices, _with_whole_paths(choices, job.settings))
            provenance.write_pictures(run, pictures)
        except WriteFailed as error:
            raise Refused(error.cause, error.remedy) from error
        return launch(run, engine, Assignment(owner=owner, news=news), ranks)


def start_sampling(
    run: RunFolder,
    checkpoint: str = "last",
    prompts: tuple[str, ...] = (),
    *,
    owner: int | None = None,
    find_engine: EngineFinder = choose_engine,
    reporter: Reporter = SILENT,
) -> RunWatcher:
    """Draw samples from a checkpoint of a run that is not running."""
    settings = run.settings()
    find_checkpoint(run, checkpoint)
    require_in_place(run, {}, ("model", "sample"))
    if prompts and settings.sample.prompts is None:
        raise Refused("This run's model reads no text.", "Draw the samples without a prompt.")
    engine = find_engine(settings.device.backend, settings.device.first_gpu)
    assignment = Assignment(task="sample", owner=owner, checkpoint=checkpoint, prompts=prompts)
    with claimed(run, reporter):
        return launch(run, engine, assignment)


def start_judging(
    run: RunFolder,
    rounds: int | None = None,
    *,
    owner: int | None = None,
    find_engine: EngineFinder = choose_engine,
    reporter: Reporter = SILENT,
) -> RunWatcher:
    """Judge the checkpoints of a run that is not running, on more pictures than it drew."""
    require_idle(run, reporter)
    find_checkpoint(run)
    require_in_place(run, {})
    job = resolve(run.stored(), reporter, provenance.earlier_split(run))
    settings = job.settings
    if why := why_not_judged(settings, job.model.spec, job.data):
        raise Refused(why, f"Look at its samples in {run.samples}.")
    rounds = rounds or max(CLOSE_ROUNDS, settings.judge.rounds or 0)
    judge = settings.judge.model_copy(update={"rounds": rounds})
    news = provenance.check_pictures(run, provenance.pictures_of(settings, job.data), True)
    engine = find_engine(settings.device.backend, settings.device.first_gpu)
    with claimed(run, reporter):
        keep_earlier_results(run)
        return launch(run, engine, Assignment(task="judge", owner=owner, judge=judge, news=news))


def terminal_runs_folder() -> Path:
    """./runs, but not in a bundle's own folder, which is deleted to update it."""
    program_folder = Path(sys.executable).resolve().parent
    if bundle_folder() and Path.cwd().resolve().is_relative_to(program_folder):
        return data_folder() / "runs"
    return Path("runs")


def suggested_name(layer: Overrides) -> str:
    settings = build_settings(layer)
    folders = [folder.path.absolute().name for folder in settings.data.folders]
    return settings.save.name or next(iter(folders), "lora")


def _with_whole_paths(choices: Overrides, settings: Settings) -> Overrides:
    """Read back from the run folder, a relative path would lead elsewhere."""
    given = build_settings(choices).model_dump()
    names = {table: {key for key in keys if given[table][key]} for table, keys in PATH_KEYS.items()}
    paths = settings.model_dump(include=names)
    return merge(choices, {table: values for table, values in paths.items() if values})


def _check_format(run: RunFolder) -> None:
    """A later release's run is neither resumed nor started over: its saves may be unknown to us."""
    if run.exists():
        read_state(run)
        require_known_config(run.config)


def _nothing_left_to_do(run: RunFolder, job: ResolvedRun) -> RunWatcher | None:
    name, experts = adapter_name(run, job.settings), list(job.model.spec.components.experts)
    is_exported = all(path.exists() for path in result_files(run, name, "", experts))
    # A run of 0.1.0 lacks the settings that came later.
    stored = run.settings()
    ignored: Overrides = {"judge": True, "noise": {"mix"}} if stored.noise.mix is None else {}
    is_same = job.settings.model_dump(exclude=ignored) == stored.model_dump(exclude=ignored)
    if not (is_exported and is_same):
        return None
    watcher = RunWatcher(run)
    watcher.poll()
    ended = watcher.state.ended
    return watcher if ended and ended.outcome == watcher.state.status == "finished" else None
