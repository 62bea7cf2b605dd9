"""The dialogs that make a folder for Civitai or Hugging Face: the details, then the pictures."""

from functools import partial
from pathlib import Path
from typing import Literal

from impasto.gui import desktop, words
from impasto.gui.jobs import jobs
from impasto.gui.pages.runs.export import checkpoint_choice
from impasto.gui.pages.runs.publish_pictures import PictureChooser
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Checkbox, Choice, Lines
from impasto.gui.widgets.dialogs import Dialog, ask_file, ask_folder
from impasto.gui.widgets.layout import Box, at_left, at_right, stack
from impasto.gui.widgets.questions import Questions
from impasto.gui.widgets.text import Problem, Text
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.folder import RunFolder, unused_folder
from impasto.runs.publishing.details import Details, remember_details, suggest_details
from impasto.runs.publishing.licences import BASE, LICENCES, binds_derived_models
from impasto.runs.publishing.pictures import Offer, Shown, offer_pictures, picture_at, prompts_of
from impasto.runs.publishing.publish import Published, publish
from impasto.runs.state import read_state
from impasto.settings.schema import Settings
from impasto_system.errors import ImpastoError

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def offer_publish(
    shell: Shell,
    run: RunFolder,
    best: int | None,
    checkpoints: list[Checkpoint],
    chosen: int | None = None,
    cover: Path | None = None,
) -> None:
    """Ask what to share, and write the folder. The step `chosen` or `best` is preselected.

    `cover` is a picture of the test bench to offer as the cover.
    """

    def read(_: object) -> "_Publishing":
        return _Publishing(shell, run, run.settings(), best, checkpoints, chosen, cover)

    jobs.run(shell.root, read, _Publishing.ask_for_details)


class _Publishing:
    """The answers so far, which outlive each dialog, so that going back loses none."""

    def __init__(
        self,
        shell: Shell,
        run: RunFolder,
        settings: Settings,
        best: int | None,
        checkpoints: list[Checkpoint],
        chosen: int | None,
        cover: Path | None,
    ) -> None:
        self._shell, self._run, self._settings = shell, run, settings
        self._best, self._checkpoints, self._checkpoint = best, checkpoints, checkpoints[-1]
        self._step, self._cover = chosen, cover
        self._suggested = self._details = suggest_details(run, settings, checkpoints[-1].metadata)
        self._noun = words.result_of(self._checkpoint.metadata.method)
        self._pictures: dict[int, list[Shown]] = {}
        self._shares_prompts = False

    def ask_for_details(self) -> None:
        text = "This makes a folder for Civitai or Hugging Face. Nothing is uploaded."
        dialog = Dialog(self._shell.root, f"Publish your {self._noun}", text)
        rows, old = stack(Questions(dialog.body)), self._details
        base = old.ancestor(self._checkpoint.metadata.family)
        choice = checkpoint_choice(rows, self._checkpoints, self._best, self._step)
        rows.add("Checkpoint", choice, wide=False)
        name = rows.ask_text("name", "Name", old.name)
        author = rows.ask_text("author", "Author", old.author, "The name that you go by")
        description = rows.ask("description", "Description", Lines(rows, 3, lambda _: None))
        description.show(old.description)
        triggers = rows.ask_text("triggers", "Trigger words", old.triggers, "With commas between")
        model = rows.ask_text("base_model", "Base model", old.base_model, "Its public name")
        titles = {BASE: f"As the base model: {base.licence}"} | LICENCES
        licence = rows.add("Licence", Choice(rows, titles, old.licence), wide=False)
        if binds_derived_models(base):
            rows.explain(f"The terms of {base.title} apply, whichever you choose.")

        def read() -> Details:
            return Details(
                name=name.get(),
                author=author.get(),
                description=description.get(),
                licence=licence.chosen,
                triggers=triggers.get(),
                base_model=model.get(),
            ).checked()

        if details := dialog.wait({"Next": partial(rows.checked, read)}, name):
            self._details, self._checkpoint = details, self._checkpoints[choice.chosen]
            self._step = self._checkpoint.step
            jobs.run(self._shell.root, self._find_pictures, self._ask_for_pictures)

    def _find_pictures(self, _: object) -> Offer:
        return offer_pictures(self._run, self._settings, read_state(self._run), self._checkpoint)

    def _ask_for_pictures(self, offer: Offer, failure: ImpastoError | None = None) -> None:
        dialog = Dialog(self._shell.root, "Choose the pictures", "Click one to make it the cover.")
        body, step = dialog.body, self._checkpoint.step
        for note in (*offer.notes, *self._details.licence_notes(self._checkpoint.metadata.family)):
            stack(Text(body, note, "small", look.colours.accent_text, "wrap"), below=look.s)

        def show_prompts() -> None:
            texts = prompts_of(chooser.shared)
            prompts.show("\n".join(texts))
            prompts.text.yview_moveto(0)
            # Consent is for the prompts that were on show when it was given.
            if not shown.issuperset(texts):
                consent.show(False)
            shown.update(texts)

        def add_picture() -> None:
            if path := ask_file(dialog, "Choose a picture that it drew", *_PICTURE_SUFFIXES):
                problem.set(None)
                find = partial(picture_at, path, offer, self._run, self._settings)
                jobs.run(dialog, lambda _: find(), chooser.make_cover, failed=problem.set)

        def choose_folder() -> Path | Literal[False]:
            title = "Where shall the folder be made?"
            return ask_folder(dialog, title, self._shell.preferences.export_folder) or False

        usual = [*(each for each in offer.tries if each.file == self._cover), *offer.samples]
        offered, shared = [*usual, *offer.tries], self._pictures.get(step, usual)
        chooser = stack(PictureChooser(body, offered, shared, show_prompts))
        stack(Text(body, "Their prompts, which may come from your captions"), look.s)
        prompts, shown = stack(Lines(body, 3, role="small"), look.xs), set[str]()
        row = stack(Box(body), look.s)
        consent = at_left(Checkbox(row, "Share these prompts too"))
        at_right(Button(row, "Add a picture…", add_picture, "quiet", "image"))
        problem = stack(Problem(body))
        problem.set(failure)
        show_prompts()
        consent.show(bool(failure) and self._shares_prompts)
        answer = dialog.wait({"Make the folder": choose_folder, "Back": lambda: "back"})
        self._pictures[step], self._shares_prompts = chooser.shared, consent.is_ticked
        if isinstance(answer, Path):
            self._write(offer, answer)
        elif answer:
            self.ask_for_details()

    def _write(self, offer: Offer, parent: Path) -> None:
        shell, details, checkpoint = self._shell, self._details, self._checkpoint

        def write(_: object) -> Published:
            folder, shared = unused_folder(parent, details.stem), self._pictures[checkpoint.step]
            made = publish(
                checkpoint, self._settings, details, shared, folder.path, self._shares_prompts
            )
            remember_details(self._run, details, details.licence != self._suggested.licence)
            return made

        def done(made: Published) -> None:
            shell.preferences.export_folder = parent
            shell.remember()
            more = "\n".join([words.place(made.folder), *made.warnings])
            show = {"Open folder": partial(desktop.show_folder, made.folder)}
            shell.tell(f"Your {self._noun} is ready to upload.", more, buttons=show)

        failed = partial(self._ask_for_pictures, offer)
        jobs.run(shell.root, write, done, failed=failed, must_finish=True)
