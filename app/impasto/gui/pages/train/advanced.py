"""The Advanced tab: the settings that apply to this run, by section or by search."""

import tkinter as tk
from collections import Counter
from collections.abc import Callable
from functools import partial

from impasto.gui.jobs import Timer
from impasto.gui.pages.train.setting_row import SettingRow
from impasto.gui.shell import Shell
from impasto.gui.state.guidance import Guidance
from impasto.gui.style import look
from impasto.gui.widgets.controls import Field
from impasto.gui.widgets.drawing import RowList
from impasto.gui.widgets.layout import Box, fill, has_focus, in_grid, on_key, show_if, stack
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Card, Text, hint
from impasto.settings.fields import offered_fields, search_fields, section_titles

# Listed among the sections, though it gathers settings from all of them.
_CHANGED = "changed"
_TITLES = {_CHANGED: "Changed"} | section_titles()
_ROWS_AT_ONCE, _MOST_NAMED = 3, 6


class _Sections(RowList[str]):
    """The links to the sections, each with the number of its changed settings."""

    def __init__(self, parent: tk.Misc, clicked: Callable[[str], None]) -> None:
        super().__init__(parent, clicked)
        self.pitch = look.px(32)
        self.changes: Counter[str] = Counter()
        self.faulty: set[str] = set()
        self.canvas.configure(width=look.px(150), takefocus=True)
        on_key(self.canvas, "<Up>", partial(self._move, -1))
        on_key(self.canvas, "<Down>", partial(self._move, 1))

    def draw_row(self, row: str, middle: int) -> None:
        colours = look.colours
        ink = colours.accent_text if row == self.current else colours.text
        ink = colours.bad if row in self.faulty else ink
        self.write(look.px(10), middle, _TITLES[row], "body", anchor="w", fill=ink)
        if count := self.changes[row]:
            self.write(
                self.width - look.s, middle, str(count), anchor="e", fill=colours.accent_text
            )

    def _move(self, distance: int) -> None:
        place = self.rows.index(self.current) + distance if self.current in self.rows else 0
        self._clicked(self.rows[place % len(self.rows)])


class Advanced(Card):
    """Rows are slow to build, so only those asked for are, and a few at a time."""

    def __init__(self, parent: tk.Misc, shell: Shell) -> None:
        super().__init__(parent)
        self._shell, self._filling = shell, Timer(self, self._list_more)
        self._guidance, self._section = Guidance(), "model"
        self._rows: dict[str, SettingRow] = {}
        self._wanted: list[str] = []
        self._listed: list[str] = []
        self._search = stack(Field(self.body, "Search every setting", self._begin), below=look.m)
        columns = fill(Box(self.body))
        self._sections = _Sections(columns, self._open)
        self._sections.pack(side="left", fill="y", padx=(0, look.s))
        self._area = fill(ScrollArea(columns))
        self._area.body.columnconfigure(0, weight=1)
        self._heading = in_grid(Text(self._area.body, "", "figure"), 0, pady=look.xs)
        self._note = in_grid(hint(self._area.body), len(offered_fields()) + 1, pady=look.m)

    def refresh(self, guidance: Guidance) -> None:
        self._guidance = guidance
        form, fields = self._shell.form, offered_fields()
        # A row does not vanish while it is being edited, or as its Reset is pressed.
        held = {key for key in self._listed if has_focus(self._rows[key])}
        hidden = guidance.hidden(form) - held
        tables = dict.fromkeys(field.table for key, field in fields.items() if key not in hidden)
        if self._section not in (_CHANGED, *tables):
            self._section = "model"
        changed = [field.table for key, field in fields.items() if key in form.values]
        self._sections.changes = Counter(changed + [_CHANGED] * len(changed))
        self._sections.faulty = {key.partition(".")[0] for key in guidance.problems}
        search = self._search.get().strip()
        self._sections.show([_CHANGED, *tables], None if search else self._section, "")
        if search:
            found = [field.key for field in search_fields(search)]
        elif self._section == _CHANGED:
            found = [key for key in fields if key in form.values or key in held]
        else:
            found = [key for key, field in fields.items() if field.table == self._section]
        self._heading.set("Search results" if search else _TITLES[self._section])
        self._list([key for key in found if key not in hidden])
        self._explain_absent([key for key in found if key in hidden], bool(search))

    def go_to(self, key: str) -> None:
        self._search.show(key)
        self._begin()

    def show_changed(self) -> None:
        self._open(_CHANGED)

    def _open(self, section: str) -> None:
        self._section = section
        self._sections.canvas.focus_set()
        self._search.show("")
        self._begin()

    def _begin(self, _: object = None) -> None:
        self._area.scroll_to(0)
        self.refresh(self._guidance)

    def _list(self, keys: list[str]) -> None:
        if keys != self._wanted:
            for key in self._rows.keys() - keys:
                self._rows[key].grid_remove()
            self._wanted, self._listed = keys, []
        for key in self._listed:
            self._rows[key].refresh(self._guidance)
        self._list_more()

    def _list_more(self) -> None:
        new = 0
        for key in self._wanted[len(self._listed) :]:
            if key not in self._rows or not self._rows[key].winfo_manager():
                if (new := new + 1) > _ROWS_AT_ONCE:
                    self._filling.restart(20)
                    return
                if key not in self._rows:
                    self._rows[key] = SettingRow(self._area, self._shell, offered_fields()[key])
            self._listed.append(key)
            row = in_grid(self._rows[key], len(self._listed), pady=look.s)
            row.lift()  # The Tab key follows the stacking order.
            row.refresh(self._guidance)

    def _explain_absent(self, hidden: list[str], is_search: bool) -> None:
        fields, unused = offered_fields(), self._guidance.unused
        if hidden and is_search:
            lines = [f"{fields[key].label} is not shown. {unused[key]}" for key in hidden]
            note = "\n".join(lines[:_MOST_NAMED])
        elif hidden:
            note = f"Not used by this run: {', '.join(fields[key].label for key in hidden)}."
        elif not self._wanted:
            note = "No setting matches." if is_search else "Every setting is as Impasto has it."
        else:
            note = ""
        self._note.set(note)
        show_if(self._note, note)
