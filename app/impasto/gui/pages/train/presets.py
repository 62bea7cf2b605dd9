"""Loads and saves settings: presets, TOML files, and other trainers' configs."""

from functools import partial
from pathlib import Path

from impasto.gui.jobs import jobs
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Item, MenuItem
from impasto.gui.widgets.dialogs import Dialog, ask_file, ask_new_file, ask_text, confirm
from impasto.gui.widgets.layout import Box, stack
from impasto.gui.widgets.text import Text, hint
from impasto.importers.import_config import Imported, import_config
from impasto.importers.report import LEGEND, readable
from impasto.runs.folder import file_name
from impasto.settings.config_file import read_config
from impasto.settings.form import SettingsForm
from impasto.settings.presets import presets_folder, saved_presets, write_preset
from impasto_system.errors import Refused


def preset_items(shell: Shell) -> list[MenuItem]:
    presets = [(path.stem, partial(load_settings, shell, path)) for path in saved_presets()]
    return [
        *([*presets, None] if presets else []),
        Item("Save these settings…", partial(_save_preset, shell), "save"),
        Item("Open a TOML file…", partial(_ask_to_load, shell), "file"),
        Item("Write a TOML file…", partial(_write_file, shell), "export"),
        None,
        Item("Start afresh", lambda: shell.replace_form(SettingsForm()), "refresh"),
    ]


def ask_to_import(shell: Shell) -> None:
    """Fill the Train page from another trainer's config, once the user has seen the report."""
    title = "Import a config of kohya, musubi-tuner, OneTrainer or ai-toolkit"
    if path := ask_file(shell.root, title, ".toml", ".json", ".yaml", ".yml"):
        import_file(shell, path)


def import_file(shell: Shell, path: Path) -> None:
    jobs.run(shell.root, partial(import_config, path), partial(_offer, shell))


def _offer(shell: Shell, imported: Imported) -> None:
    dialog = Dialog(shell.root, f"Settings from {imported.tool}", f"{LEGEND} No file is changed.")
    report = dialog.scrolling_body(680)
    for part in readable(imported.entries, imported.differences):
        colour = look.colours.bad if part.fate == "attention" else None
        stack(Text(report, part.heading, "heading", colour), look.l)
        for line in part.lines:
            row = stack(Box(report), look.s)
            hint(row, "\N{BULLET}", "body", "whole").pack(side="left", anchor="n", padx=look.s)
            stack(Text(row, line, fit="wrap"))
    if dialog.choose("Use these settings"):
        shell.replace_form(SettingsForm.of(imported.overrides))


def _ask_to_load(shell: Shell) -> None:
    if path := ask_file(shell.root, "Open settings", ".toml"):
        load_settings(shell, path)


def load_settings(shell: Shell, path: Path) -> None:
    shell.replace_form(SettingsForm.of(read_config(path)))


def _write_file(shell: Shell) -> None:
    if path := ask_new_file(shell.root, "Write settings", "settings.toml"):
        _write(shell, path)


def _save_preset(shell: Shell) -> None:
    def path_of(name: str) -> Path:
        if name != file_name(name):
            raise Refused("That cannot be a file's name.", "Use letters, digits and spaces.")
        return presets_folder() / f"{name}.toml"

    how = "A preset is a TOML file, which the command line takes too."
    if path := ask_text(shell.root, "Name this preset", how, "Save", path_of):
        question = f"Replace {path.stem}?", "A preset of that name exists.", "Replace"
        if not path.exists() or confirm(shell.root, *question):
            _write(shell, path)


def _write(shell: Shell, path: Path) -> None:
    write_preset(path, shell.form.overrides())
    shell.tell("Your settings are saved.", str(path))
