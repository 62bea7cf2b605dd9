"""Changes the sample prompts, the intervals or the learning rate of a run that has begun.

A run that is training is paused and resumed, and keeps its turn on the GPU. So it goes on exactly
as if the user had resumed it with these changes.
"""

from impasto.planning.resolve import ResolvedRun
from impasto.runs.change_log import Change, read_changes, record_changes
from impasto.runs.checkpoints import last_checkpoint
from impasto.runs.description import setting_texts
from impasto.runs.folder import RunFolder
from impasto.runs.processes import commands, queue
from impasto.runs.processes.launch import claimed, require_idle
from impasto.runs.starting import provenance
from impasto.runs.starting.resuming import read_choices, resumed
from impasto.runs.starting.start import start_training, write_settings
from impasto.runs.starting.waiting import edit_waiting
from impasto.runs.state import read_state
from impasto.settings.overrides import BadSetting, Overrides, merge, require_unicode
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import SILENT, Reporter

ADJUSTABLE = (
    "sample.prompts",
    "sample.every",
    "save.every",
    "validation.every",
    "train.learning_rate",
)


def check_adjustment(run: RunFolder, changes: Overrides, reporter: Reporter) -> ResolvedRun:
    """Refuse, with the run untouched, whatever would keep it from going on with these changes."""
    for key in (f"{table}.{name}" for table, values in changes.items() for name in values):
        if key.removesuffix("_epochs") not in ADJUSTABLE:
            raise BadSetting(
                key,
                f"{key} cannot be changed while a run goes on.",
                f"These can: {', '.join(ADJUSTABLE)}.",
            )
    before = run.settings()
    if "prompts" in changes.get("sample", {}) and before.sample.prompts is None:
        raise BadSetting("sample.prompts", "This run's model reads no text.", "Give no prompts.")
    is_training = _is_training(run)
    if is_training and before.device.ranks:
        raise Refused("torchrun started this run.", "Pause it, and resume it with the changes.")
    read_changes(run)
    job = resumed(run, changes, reporter)
    require_unicode(job.settings)
    if is_training:
        pictures = provenance.pictures_of(job.settings, job.data)
        if news := provenance.check_pictures(run, pictures, allow_missing=True):
            raise Refused(
                f"A change now would also change what the run trains on. {news}",
                "Put the pictures and captions back as they were, or pause the run first.",
            )
    return job


def adjust(run: RunFolder, changes: Overrides, reporter: Reporter = SILENT) -> list[Change]:
    """Apply and record the changes. A run that is not training is not started."""
    job = check_adjustment(run, changes, reporter)
    before, after = setting_texts(run.settings()), setting_texts(job.settings)
    if all(before[key] == after[key] for key in ADJUSTABLE):
        return []
    if (place := queue.place_of(run)) and place.is_waiting:
        step = _saved_step(run)
        edit_waiting(run, changes, reporter)
    elif _is_training(run):
        step = _restart(run, changes, reporter)
    else:
        with claimed(run, reporter):
            step = _saved_step(run)
            write_settings(run, job, merge(read_choices(run), changes))
    after = setting_texts(run.settings())
    made = [
        Change(step=step, key=key, before=before[key], after=after[key])
        for key in ADJUSTABLE
        if before[key] != after[key]
    ]
    record_changes(run, made)
    return made


def _restart(run: RunFolder, changes: Overrides, reporter: Reporter) -> int:
    """Pause and resume with the changes, and return the step at which that was."""
    with queue.keeping_turn(run):
        state = commands.end_run(run, "pause", reporter)
        require_idle(run, reporter)
        if state.status != "paused":
            raise Refused(f"The run {state.status} before it could be changed.", "")
        step = _saved_step(run)
        try:
            # Silent, since a reporter can cancel, which would leave the run paused.
            start_training(run, changes, resume=True)
        except ImpastoError as error:
            cause = f"The run is paused at step {step:,}, and could not go on. {error.cause}"
            resume = action("go on", "resume", run.path)
            raise ImpastoError(cause, error.advice, *error.actions, resume) from error
    return step


def _is_training(run: RunFolder) -> bool:
    return run.is_alive() and read_state(run).status == "running"


def _saved_step(run: RunFolder) -> int:
    return last.step if (last := last_checkpoint(run)) else 0
