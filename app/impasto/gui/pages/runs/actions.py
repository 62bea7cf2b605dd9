"""The buttons and menu items that a run offers in each state, and their commands."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from impasto.adapters.shapes import ADAPTER_METHODS
from impasto.gui import desktop, words
from impasto.gui.jobs import Timer, jobs
from impasto.gui.pages.runs.dialogs import choose_kept, locate, show_pictures
from impasto.gui.pages.runs.editing import ChangeDialog, ask_for_notes, ask_to_delete, ask_to_rename
from impasto.gui.pages.runs.export import offer_export
from impasto.gui.pages.runs.publish import offer_publish
from impasto.gui.pages.runs.queue_view import ask_to_edit
from impasto.gui.shell import Shell
from impasto.gui.state.run_view import RunView
from impasto.gui.widgets.controls import Buttons, Command, Item, MenuItem
from impasto.gui.widgets.dialogs import ask_text, confirm
from impasto.runs.change_log import Change
from impasto.runs.checkpoints import Checkpoint, list_checkpoints
from impasto.runs.description import change_sentence
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.reworking import Source
from impasto.runs.processes import commands, queue
from impasto.runs.starting.adjusting import adjust
from impasto.runs.starting.provenance import PicturesMissing, read_pictures
from impasto.runs.starting.relinking import Moved, missing_paths
from impasto.runs.starting.resuming import read_choices
from impasto.runs.starting.start import start_judging, start_sampling, start_training
from impasto.runs.state import RunState
from impasto.settings.form import SettingsForm
from impasto.settings.overrides import Overrides, build_settings
from impasto_system.actions import Kind
from impasto_system.errors import ImpastoError, Refused

# How long "Starting…" stays after a launch, so that the page has time to see the engine.
_ENGINE_SEEN_MS = 1000
# The icon of each button and menu item, by its title.
ICONS = {
    "Pause": "pause",
    "Resume": "play",
    "Stop": "stop",
    "Stop drawing": "stop",
    "Export": "export",
    "Try it": "test",
    "Train longer": "plus",
    "Train longer…": "plus",
    "Edit…": "edit",
    "Take out of the queue": "close",
    "Change prompts or rate…": "sliders",
    "Save now": "save",
    "Sample now": "image",
    "Sample now…": "image",
    "Judge closely": "search",
    "Publish…": "share",
    "Shrink or combine…": "tools",
    "Keep checkpoints…": "star",
    "Pictures trained on…": "data",
    "Locate moved files…": "search",
    "Duplicate": "copy",
    "Open folder": "folder",
    "Notes…": "file",
    "Rename…": "edit",
    "Remove from this list…": "exclude",
    "Delete…": "trash",
}
_Row = tuple[str, Command] | None


class Actions:
    def __init__(self, shell: Shell, run: RunFolder, state: RunState) -> None:
        self._shell, self._root, self._run, self._state = shell, shell.root, run, state
        self._is_changing = False
        # The label of a pending request, such as "Pausing…".
        self._awaited: str | None = None
        self._patience = Timer(shell.root, partial(self._await, None))

    def follow(self, view: RunView) -> str | None:
        """Update the run's state, and return the label of the pending request, if any."""
        if view.state.status != self._state.status:
            self._await(None)
        self._state = view.state
        return "Changing…" if self._is_changing else self._awaited

    def buttons(self) -> Buttons:
        """Return the commonest actions, the likeliest first."""
        state = self._state
        export: dict[str, Command] = {"Export": self._export} if state.saved_step else {}
        test: dict[str, Command] = {"Try it": self._test} if state.saved_step else {}
        if state.waiting:
            return export | {"Give up the unsaved steps": self._discard}
        if state.status == "queued":
            edit = partial(ask_to_edit, self._shell, self._run)
            return self._moves() | {"Edit…": edit, "Take out of the queue": self._pause}
        if state.status == "running":
            return {"Pause": self._pause, "Stop": self._stop} | export
        if state.is_sampling:
            return export | {"Stop drawing": partial(commands.send, self._run, "stop")}
        if state.status == "finished":
            return export | test | {"Train longer": self._train_longer}
        return {"Resume": self._resume, **export, **test}

    def verdict_buttons(self) -> Buttons:
        """Return the button that does what the verdict says, if there is one."""
        state = self._state
        if not (verdict := state.verdict) or not self._is_idle:
            return {}
        match verdict.action:
            case "train_longer" if verdict.more_steps and state.status == "finished":
                longer = {"train": {"steps": verdict.step + verdict.more_steps}}
                return {f"Train {verdict.more_steps:,} more": partial(self._resume, longer)}
            case "export":
                return {f"Export step {state.best_step or 0:,}": self._export}
            case "keep_others":
                return {"Set up that run": partial(self._duplicate, {"prior.target": "model"})}
            case "lower_rate":
                return {"Set up that run": self._duplicate_with_lower_rate}
            case "judge" if not state.was_judged_closely:
                return {"Judge closely": self._judge}
        return {}

    def remedies(self, error: ImpastoError) -> dict[Kind, tuple[str, Command]]:
        """Return buttons for an error's suggested actions, unless they concern another run."""
        if not any(str(self._run.path) in action.arguments for action in error.actions):
            return {}
        return {"resume": ("Resume", self._resume), "relink": ("Locate…", self._locate_missing)}

    def menu(self) -> list[MenuItem]:
        state, is_idle = self._state, self._is_idle
        items: list[_Row] = []
        if state.status == "running":
            items += [
                ("Change prompts or rate…", self._change),
                *([("Try it", self._test)] if state.saved_step else []),
                ("Save now", partial(self._ask, "save", "It saves after this step.")),
                ("Sample now", partial(self._ask, "sample", "It draws samples after this step.")),
                None,
            ]
        elif state.saved_step and is_idle:
            longer = [] if state.status == "finished" else [("Train longer…", self._train_longer)]
            longer += [("Change prompts or rate…", self._change)]
            items += [("Sample now…", self._sample), ("Judge closely", self._judge), *longer, None]
        keep = partial(self._with_checkpoints, partial(choose_kept, self._root, self._run))
        housekeeping: list[_Row] = [
            ("Rename…", partial(ask_to_rename, self._shell, self._run)),
            ("Remove from this list…", self._forget),
            ("Delete…", partial(ask_to_delete, self._shell, self._run)),
        ]
        tools = partial(self._shell.show_tools, Source(self._run.path, "best"))
        has_adapter = state.saved_step and self._method in ADAPTER_METHODS
        items += [
            *([("Publish…", self._publish)] if state.saved_step else []),
            *([("Shrink or combine…", tools)] if has_adapter else []),
            *([("Keep checkpoints…", keep)] if state.saved_step else []),
            ("Pictures trained on…", self._show_pictures),
            *([("Locate moved files…", self._locate_missing)] if is_idle else []),
            ("Duplicate", partial(self._duplicate, {})),
            ("Open folder", partial(desktop.show_folder, self._run.path)),
            None,
            ("Notes…", partial(ask_for_notes, self._shell, self._run)),
            *(housekeeping if is_idle else []),
        ]
        return _with_icons(items)

    def all_items(self) -> list[MenuItem]:
        """Return the buttons and the menu as one menu."""
        return [*_with_icons(self.buttons().items()), None, *self.menu()]

    @property
    def _is_idle(self) -> bool:
        state = self._state
        return not (state.status in ("running", "queued") or state.is_sampling or state.waiting)

    @property
    def _method(self) -> str:
        summary = (self._shell.runs or {}).get(self._run)
        return summary.settings.train.kind if summary and summary.settings else "lora"

    def _await(self, text: str | None) -> None:
        self._patience.cancel()
        self._awaited = text

    def _ask(self, command: commands.Command, promise: str) -> None:
        commands.send(self._run, command)
        self._shell.tell(promise)

    def _pause(self) -> None:
        self._end("pause", "Pausing…")

    def _end(self, how: commands.Ending, label: str) -> None:
        """Ask in a job, since ending a run that sleeps in the queue waits for locks."""

        def failed(error: ImpastoError) -> None:
            self._await(None)
            self._shell.show_error(error)

        self._await(label)
        jobs.run(
            self._root, lambda _: commands.send(self._run, how), failed=failed, must_finish=True
        )

    def _stop(self) -> None:
        what = f"Its {words.result_of(self._method)} is written as it stands now."
        if confirm(self._root, "Stop this run?", f"{what} You can resume it later.", "Stop it"):
            self._end("stop", "Stopping…")

    def _discard(self) -> None:
        what = "The run ends, and can be resumed from its last checkpoint."
        if confirm(self._root, "Give up the unsaved steps?", what, "Give them up"):
            commands.send(self._run, "discard")

    def _moves(self) -> dict[str, Command]:
        runs = self._shell.runs or {}
        line = [run for run, summary in runs.items() if summary.state.status == "queued"]
        moves: dict[str, Command] = {}
        if self._run in line[1:]:
            moves["Move up"] = partial(self._move, -1)
        if self._run in line[:-1]:
            moves["Move down"] = partial(self._move, 1)
        return moves

    def _move(self, distance: int) -> None:
        def move(_: object) -> None:
            if place := queue.place_of(self._run):
                queue.move(self._run, place.ahead + distance)

        jobs.run(self._root, move, must_finish=True)

    def _launch(self, start: Callable[..., Any]) -> None:
        """Start an engine. `start` takes `reporter`, and `allow_missing` if it resumes."""

        def failed(error: ImpastoError) -> None:
            self._await(None)
            if isinstance(error, Moved):
                if locate(self._root, self._run, error.path):
                    self._launch(start)
            elif isinstance(error, PicturesMissing):
                text = f"{error.cause}\n\nIf they are on another drive, connect it and try again."
                if confirm(self._root, "Many pictures are missing", text, "Go on without them"):
                    self._launch(partial(start, allow_missing=True))
            else:
                self._shell.show_error(error)

        self._await("Starting…")
        jobs.run(
            self._root,
            lambda reporter: start(reporter=reporter),
            lambda _: self._patience.restart(_ENGINE_SEEN_MS),
            failed=failed,
            must_finish=True,
        )

    def _resume(self, changes: Overrides | None = None) -> None:
        self._launch(partial(start_training, self._run, changes or {}, resume=True))

    def _change(self) -> None:
        def ended() -> None:
            self._is_changing = False

        def failed(error: ImpastoError) -> None:
            ended()
            self._shell.show_error(error)

        def done(made: list[Change]) -> None:
            ended()
            headline = f"{self._run.path.name} has its new settings."
            self._shell.tell(headline, "\n".join(map(change_sentence, made)))

        is_training = self._state.status == "running"
        if changes := ChangeDialog(self._root, self._run, self._run.settings(), is_training).ask():
            self._is_changing = True
            work = partial(adjust, self._run, changes)
            jobs.run(self._root, work, done, failed=failed, must_finish=True)

    def _test(self) -> None:
        self._shell.test_run(self._run)

    def _judge(self) -> None:
        self._launch(partial(start_judging, self._run))

    def _train_longer(self) -> None:
        # A finished run may have stopped early, before train.steps.
        is_finished = self._state.status == "finished"
        total = self._state.step if is_finished else self._run.settings().train.steps

        def take(text: str) -> None:
            changes = {"train": {"steps": text}}
            if (build_settings(changes).train.steps or 0) <= total:
                raise Refused(f"It has {total} steps already.", "Give a larger number.")
            self._resume(changes)

        how = f"It has {total} steps. How many should it have in all? Today's result is kept."
        ask_text(self._root, "Train longer", how, "Go on", take, str(math.ceil(1.5 * total)))

    def _sample(self) -> None:
        def draw(prompt: str) -> None:
            self._launch(partial(start_sampling, self._run, "last", (prompt,) if prompt else ()))

        how = "What should the latest checkpoint draw? Leave it empty for the run's own prompts."
        if self._run.settings().sample.prompts is None:
            draw("")
        else:
            ask_text(self._root, "Draw samples", how, "Draw", draw)

    def _locate_missing(self) -> None:
        while missing := missing_paths(self._run):
            if not locate(self._root, self._run, missing[0]):
                return
        self._shell.tell("The run's pictures and model are where it left them.")

    def _show_pictures(self) -> None:
        jobs.run(self._root, lambda _: read_pictures(self._run), partial(show_pictures, self._root))

    def _with_checkpoints(self, use: Callable[[list[Checkpoint]], None]) -> None:
        def read(_: object) -> list[Checkpoint]:
            if not (checkpoints := list_checkpoints(self._run)):
                raise Refused("This run has no checkpoint.", "Let it train until its first save.")
            return checkpoints

        jobs.run(self._root, read, use)

    def _export(self) -> None:
        best = self._state.judged_best
        self._with_checkpoints(partial(offer_export, self._shell, self._run, best))

    def _publish(self) -> None:
        best = self._state.judged_best
        self._with_checkpoints(partial(offer_publish, self._shell, self._run, best))

    def _duplicate(self, changes: Mapping[str, str]) -> None:
        form = SettingsForm.of(read_choices(self._run))
        for key, text in {"save.name": "", **changes}.items():
            form.set(key, text)
        self._shell.replace_form(form)

    def _duplicate_with_lower_rate(self) -> None:
        rate = self._run.settings().train.learning_rate
        self._duplicate({"train.learning_rate": f"{rate / 3:.1g}"})

    def _forget(self) -> None:
        kept = f"Its files stay in {self._run.path}."
        if confirm(self._root, "Remove this run from the list?", kept, "Remove"):
            self._shell.forget_run(self._run)


def _with_icons(rows: Iterable[_Row]) -> list[MenuItem]:
    return [row and Item(*row, ICONS.get(row[0], "")) for row in rows]
