"""What can be done with a run, given its state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from impasto.gui import desktop, words
from impasto.gui.pages.runs.export import offer_export
from impasto.gui.pages.runs.holdings import choose_kept, locate, show_pictures
from impasto.gui.state.form import SettingsForm
from impasto.gui.state.run_view import RunView
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import Action, MenuItems
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.processes import commands, queue
from impasto.runs.starting.provenance import PicturesMissing, read_pictures
from impasto.runs.starting.relinking import Moved, missing_paths
from impasto.runs.starting.resuming import read_choices
from impasto.runs.starting.start import start_judging, start_sampling, start_training
from impasto.settings.overrides import Overrides, build_settings
from impasto_system.errors import ImpastoError, Refused

if TYPE_CHECKING:
    from impasto.gui.window import Window


class Actions:
    def __init__(self, window: Window, run: RunFolder) -> None:
        self._window, self._run = window, run
        # What was asked for and has not happened yet, and the status at that time.
        self._awaited: tuple[str, str] | None = None
        self._view: RunView | None = None

    def awaited(self, view: RunView) -> str | None:
        self._view = view
        if self._awaited and self._awaited[1] != view.status:
            self._awaited = None
        return self._awaited[0] if self._awaited else None

    def buttons(self, view: RunView) -> dict[str, Action]:
        """The first is the likeliest."""
        export = {"Export": self._export} if view.saved_step else {}
        if view.waiting:
            return export | {"Give up the unsaved steps": self._discard}
        if view.status == "queued":
            line = [seen.run for seen in self._window.glances or () if seen.status == "queued"]
            moves: dict[str, Action] = {
                title: partial(self._move, distance)
                for title, distance, end in (("Move up", -1, line[:1]), ("Move down", 1, line[-1:]))
                if self._run in line and self._run not in end
            }
            return moves | {"Take out of the queue": self._pause}
        if view.status == "running":
            return {"Pause": self._pause, "Stop": self._stop} | export
        if view.is_sampling:
            # Samples or the judge's pictures.
            return export | {"Stop drawing": partial(commands.send, self._run, "stop")}
        if view.status == "finished":
            return export | {"Train longer": self._train_longer}
        return {"Resume": partial(self._resume, {})} | export

    def verdict_button(self, view: RunView) -> tuple[str, Action] | None:
        """Return the title and action of the button that does what the verdict says."""
        if not (verdict := view.verdict) or not _is_idle(view):
            return None
        if verdict.action == "train_longer" and verdict.more_steps and view.status == "finished":
            longer = {"train": {"steps": verdict.step + verdict.more_steps}}
            return f"Train {verdict.more_steps:,} more", partial(self._resume, longer)
        buttons: dict[str, tuple[str, Action]] = {
            "export": (f"Export step {view.best_step or 0:,}", self._export),
            "keep_others": ("Set up that run", partial(self._duplicate, {"prior.target": "model"})),
            "lower_rate": ("Set up that run", self._duplicate_with_lower_rate),
        }
        if not view.was_judged_closely:
            buttons["judge"] = "Judge closely", self._judge
        return buttons.get(verdict.action)

    def menu(self) -> MenuItems:
        view, run = self._view, self._run
        now: MenuItems = []
        is_idle = not view or _is_idle(view)
        if view and view.status == "running":
            now = [
                ("Save now", partial(self._ask, "save", "It saves after this step.")),
                ("Sample now", partial(self._ask, "sample", "It draws samples after this step.")),
                None,
            ]
        elif view and view.saved_step and is_idle:
            longer = [] if view.status == "finished" else [("Train longer…", self._train_longer)]
            now = [("Sample now…", self._sample), ("Judge closely", self._judge), *longer, None]
        return [
            *now,
            *([("Keep checkpoints…", self._choose_kept)] if view and view.saved_step else []),
            ("Pictures trained on…", self._show_pictures),
            *([("Locate moved files…", self._locate_any)] if is_idle else []),
            ("Duplicate", self._duplicate),
            ("Open folder", partial(desktop.show_folder, run.path)),
            *([("Remove from this list…", self._forget)] if is_idle else []),
        ]

    def _await(self, text: str) -> None:
        self._awaited = (text, self._view.status) if self._view else None

    def _ask(self, command: commands.Command, promise: str) -> None:
        commands.send(self._run, command)
        self._window.tell(promise)

    def _pause(self) -> None:
        commands.send(self._run, "pause")
        self._await("Pausing…")

    def _stop(self) -> None:
        seen = (each for each in self._window.glances or () if each.run == self._run)
        method = next((each.settings.train.method for each in seen if each.settings), "lora")
        what = (
            f"Its {words.result_of(method)} is written as it stands now. You can resume it later."
        )
        if dialogs.confirm(self._window, "Stop this run?", what, "Stop it"):
            commands.send(self._run, "stop")
            self._await("Stopping…")

    def _discard(self) -> None:
        what = "The run ends, and can be resumed from its last checkpoint."
        if dialogs.confirm(self._window, "Give up the unsaved steps?", what, "Give them up"):
            commands.send(self._run, "discard")

    def _move(self, distance: int) -> None:
        for place in queue.places():
            if place.run == self._run:
                queue.move(self._run, place.ahead + distance)

    def _launch(self, work: Callable[..., Any]) -> None:
        """`work` takes `reporter`, and `allow_missing` if it may raise PicturesMissing."""

        def started(_: object) -> None:
            # By then the page has read that the engine is there.
            self._window.after(1000, self._stop_awaiting, awaited)

        def failed(error: ImpastoError) -> None:
            self._awaited = None
            if isinstance(error, Moved):
                self._window.after_idle(self._locate, error.path, partial(self._launch, work))
            elif isinstance(error, PicturesMissing):
                self._window.after_idle(self._ask_consent, error, work)
            else:
                self._window.complain(error)

        self._await("Starting…")
        awaited = self._awaited
        self._window.jobs.run(
            self._window, lambda r: work(reporter=r), started, failed=failed, must_finish=True
        )

    def _ask_consent(self, error: PicturesMissing, work: Callable[..., Any]) -> None:
        text = f"{error.cause}\n\nIf they are on another drive, connect it and resume again."
        if dialogs.confirm(self._window, "Many pictures are missing", text, "Go on without them"):
            self._launch(partial(work, allow_missing=True))

    def _locate(self, path: str, then: Action) -> None:
        if locate(self._window, self._run, path):
            then()

    def _locate_any(self) -> None:
        if not (missing := missing_paths(self._run)):
            self._window.tell("The run's pictures and model are where it left them.")
            return
        self._locate(missing[0], self._locate_any)

    def _show_pictures(self) -> None:
        show = partial(show_pictures, self._window)
        self._window.jobs.run(self._window, lambda _: read_pictures(self._run), show)

    def _choose_kept(self) -> None:
        choose = partial(choose_kept, self._window, self._run)
        self._window.jobs.run(self._window, lambda _: list_checkpoints(self._run), choose)

    def _stop_awaiting(self, awaited: object) -> None:
        if self._awaited is awaited:
            self._awaited = None

    def _resume(self, changes: Overrides) -> None:
        self._launch(partial(start_training, self._run, changes, resume=True))

    def _train_longer(self) -> None:
        # A run may have ended before its limit.
        is_finished = self._view and self._view.status == "finished"
        total = (
            self._view.step if self._view and is_finished else self._run.settings().train.steps or 0
        )

        def take(text: str) -> None:
            changes = {"train": {"steps": text}}
            if (build_settings(changes).train.steps or 0) <= total:
                raise Refused(f"It has {total} steps already.", "Give a larger number.")
            self._resume(changes)

        how = f"It has {total} steps. How many should it have in all? Today's result is kept."
        dialogs.ask_text(self._window, "Train longer", how, "Go on", take, str(-(-total * 3 // 2)))

    def _sample(self) -> None:
        def draw(prompt: str = "") -> None:
            prompts = (prompt,) if prompt else ()
            self._launch(partial(start_sampling, self._run, "last", prompts))

        if self._run.settings().sample.prompts is None:
            draw()
        else:
            how = (
                "What should the latest checkpoint draw? Leave it empty for the run's own prompts."
            )
            dialogs.ask_text(self._window, "Draw samples", how, "Draw", draw)

    def _judge(self) -> None:
        self._launch(partial(start_judging, self._run))

    def _duplicate(self, changes: Mapping[str, str] | None = None) -> None:
        draft = SettingsForm.of(read_choices(self._run))
        for key, text in {"save.name": "", **(changes or {})}.items():
            draft.set(key, text)
        self._window.take_draft(draft)

    def _duplicate_with_lower_rate(self) -> None:
        rate = self._run.settings().train.learning_rate
        self._duplicate({"train.learning_rate": f"{rate / 3:.1g}"})

    def _forget(self) -> None:
        kept = f"Its files stay in {self._run.path}."
        if dialogs.confirm(self._window, "Remove this run from the list?", kept, "Remove"):
            self._window.forget_run(self._run)

    def _export(self) -> None:
        best = self._view.best_step if self._view and self._view.verdict else None
        offer = partial(offer_export, self._window, self._run, best)
        self._window.jobs.run(self._window, lambda _: list_checkpoints(self._run), offer)


def _is_idle(view: RunView) -> bool:
    return not (view.status in ("running", "queued") or view.is_sampling or view.waiting)
