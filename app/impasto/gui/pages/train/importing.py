"""Fills the Train page from another trainer's config, once the user has seen the report."""

from __future__ import annotations

import tkinter as tk
from functools import partial
from typing import TYPE_CHECKING

from impasto.gui import words
from impasto.gui.state.form import SettingsForm
from impasto.gui.style import look
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Box, Text, hint
from impasto.importers.import_config import Imported, import_config
from impasto.importers.report import LEGEND, readable

if TYPE_CHECKING:
    from impasto.gui.window import Window


def ask_to_import(page: tk.Misc, window: Window) -> None:
    title = "Import a config of kohya, OneTrainer or ai-toolkit"
    if path := dialogs.ask_file(page, title, ".toml .json .yaml .yml"):
        done = partial(_offer, page, window)
        window.jobs.run(page, partial(import_config, path), done, failed=window.complain)


def _offer(page: tk.Misc, window: Window, imported: Imported) -> None:
    title = f"Settings from {imported.tool}"
    dialog = dialogs.Dialog(page, title, f"{LEGEND} No file is changed.")
    report = ScrollArea(dialog.body)
    height = min(look.px(420), page.winfo_height() * 3 // 5)
    report.configure(width=look.px(680), height=height)
    report.pack_propagate(False)
    report.pack(fill="x")
    for part in readable(imported.entries, imported.differences):
        colour = look.colours.bad if part.fate == "attention" else None
        Text(report.body, part.heading, "heading", colour).pack(fill="x", pady=(look.l, 0))
        for line in part.lines:
            row = Box(report.body)
            row.pack(fill="x", pady=(look.s, 0))
            hint(row, "\N{BULLET}", "body", "whole").pack(side="left", anchor="n", padx=look.s)
            Text(row, words.plain(line), fit="wrap").pack(fill="x")
    if dialog.wait(["Use these settings"]):
        window.take_draft(SettingsForm.of(imported.layer))
