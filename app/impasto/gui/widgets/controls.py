"""Buttons, choices and fields. All of them can be reached with Tab."""

import tkinter as tk
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from impasto.gui.style import Role, background, look
from impasto.gui.toolkit import ctk
from impasto.gui.widgets.layout import Box, at_left, fill, has_focus, on_key, pass_focus
from impasto.gui.widgets.menus import (
    Command,
    Item,
    MenuItem,
    MenuItems,
    Submenu,
    offer_clipboard,
    pop_up,
)
from impasto.gui.widgets.scrolling import Scrollbar
from impasto.gui.widgets.tooltips import Tooltip
from impasto_system.text import valid_unicode

__all__ = ["Command", "Item", "MenuItem", "MenuItems", "Submenu", "offer_clipboard", "pop_up"]

K = TypeVar("K")
# A quiet button with a title has an outline. A bare one is a tab, or a line of a list.
Kind = Literal["primary", "plain", "quiet", "bare", "chosen"]
# Maps each button's title to its command.
Buttons = Mapping[str, Command]


class Button(ctk.CTkButton):  # type: ignore[misc]
    def __init__(
        self,
        parent: tk.Misc,
        text: str,
        command: Command,
        kind: Kind = "plain",
        icon: str = "",
        tip: str = "",
        **options: Any,
    ) -> None:
        self._kind, self._icon, self._is_enabled, self._has_ring = kind, icon, True, False
        self._behind, self._icon_side = background(parent), options.pop("icon_side", 16)
        side = "right" if icon == "down" else "left"
        # Spaces are the only padding that customtkinter offers.
        self._spaces = ("  ", "  ") if not icon else ("", " ")
        if side == "right" or "anchor" in options:
            self._spaces = "  ", "" if icon else "  "
        self._may_have_outline = bool(text) and "anchor" not in options
        shape = {"width": 1, "height": look.control_height, "compound": side}
        super().__init__(
            parent,
            text=self._padded(text),
            command=command,
            font=look.named_font("strong"),
            corner_radius=look.radius,
            **shape | self._colours() | options,
        )
        self._canvas.configure(takefocus=True)
        on_key(self._canvas, "<<TraverseIn>>", partial(self._ring, True))
        on_key(self._canvas, "<FocusOut>", partial(self._ring, False))
        for key in ("<Return>", "<space>"):
            on_key(self._canvas, key, self.invoke)
        if tip:
            Tooltip(self, tip)

    def set(
        self, text: str | None = None, kind: Kind | None = None, enabled: bool | None = None
    ) -> None:
        if text is not None and self._padded(text) != self.cget("text"):
            self.configure(text=self._padded(text))
        wanted = kind or self._kind, self._is_enabled if enabled is None else enabled
        if wanted != (self._kind, self._is_enabled):
            self._kind, self._is_enabled = wanted
            self.configure(state="normal" if self._is_enabled else "disabled", **self._colours())

    def _padded(self, text: str) -> str:
        before, after = self._spaces
        return f"{before}{valid_unicode(text)}{after}" if text else ""

    def _colours(self) -> dict[str, Any]:
        colours = look.colours
        paper, hover, ink = {
            "primary": (colours.accent, colours.accent_hover, colours.on_accent),
            "plain": (colours.raised, colours.hover, colours.text),
            "quiet": (self._behind, colours.raised, colours.muted),
            "bare": (self._behind, colours.raised, colours.muted),
            "chosen": (colours.accent_soft, colours.accent_soft, colours.accent_text),
        }[self._kind if self._is_enabled else "plain"]
        has_outline = self._kind == "quiet" and self._may_have_outline
        ink = colours.muted if not self._is_enabled else colours.text if has_outline else ink
        return {
            "fg_color": paper,
            "hover_color": hover,
            "text_color": ink,
            "text_color_disabled": colours.muted,
            "border_color": colours.text if self._has_ring else colours.hover,
            "border_width": look.px(2) if self._has_ring else look.px(1) * has_outline,
            "image": look.icon(self._icon, ink, self._icon_side) if self._icon else None,
        }

    def _ring(self, is_shown: bool) -> None:
        if is_shown != self._has_ring:
            self._has_ring = is_shown
            self.configure(**self._colours())

    def _check_image_type(self, image: Any) -> Any:
        return image  # Our images are already scaled, so skip customtkinter's warning.


class MenuButton(Button):
    """A button with a menu. `items` is called each time that the menu opens."""

    def __init__(
        self,
        parent: tk.Misc,
        text: str,
        items: Callable[[], MenuItems],
        kind: Kind = "plain",
        icon: str = "down",
    ) -> None:
        super().__init__(parent, text, lambda: self._open(items()), kind, icon)

    def _open(self, items: MenuItems) -> None:
        top = self.winfo_rooty()
        pop_up(self, items, self.winfo_rootx(), top + self.winfo_height() + look.xs, top - look.xs)


class Choice(MenuButton, Generic[K]):
    """A menu that shows which of its items is `chosen`."""

    def __init__(self, parent: tk.Misc, titles: Mapping[K, str], chosen: K) -> None:
        super().__init__(parent, titles[chosen], self._items)
        self._titles, self.chosen = titles, chosen

    def _items(self) -> MenuItems:
        return [
            Item(title, partial(self._choose, key), is_checked=key == self.chosen)
            for key, title in self._titles.items()
        ]

    def _choose(self, key: K) -> None:
        self.chosen = key
        self.set(self._titles[key])


class Tabs(Box, Generic[K]):
    """A row of buttons, of which one is `chosen`."""

    def __init__(
        self,
        parent: tk.Misc,
        titles: Mapping[K, str],
        chosen: K,
        changed: Callable[[K], Any] = lambda _: None,
        others: Kind = "bare",
    ) -> None:
        super().__init__(parent)
        self._changed, self._others = changed, others
        self.buttons = {
            key: at_left(Button(self, title, partial(self.choose, key), others), after=look.xs)
            for key, title in titles.items()
        }
        self.mark(chosen)

    def choose(self, key: K) -> None:
        self.mark(key)
        self._changed(key)

    def mark(self, key: K) -> None:
        self.chosen = key
        for each, button in self.buttons.items():
            button.set(kind="chosen" if each == key else self._others)


class Checkbox(ctk.CTkCheckBox):  # type: ignore[misc]
    def __init__(self, parent: tk.Misc, text: str, changed: Command | None = None) -> None:
        colours, side = look.colours, 2 * look.px(10)
        super().__init__(
            parent,
            text=text,
            command=changed,
            font=look.named_font("body"),
            height=side,
            checkbox_width=side,
            checkbox_height=side,
            corner_radius=look.xs,
            border_width=look.px(2),
            fg_color=colours.accent,
            hover_color=colours.accent_hover,
            border_color=colours.muted,
            checkmark_color=colours.on_accent,
            text_color=colours.text,
        )
        label = self._text_label
        label.configure(takefocus=True, highlightcolor=colours.text, highlightthickness=1)
        label.configure(highlightbackground=background(parent))
        on_key(self, "<space>", self.toggle)

    @property
    def is_ticked(self) -> bool:
        return bool(self.get())

    def show(self, is_ticked: bool) -> None:
        if is_ticked:
            self.select()
        else:
            self.deselect()


class Field(ctk.CTkEntry):  # type: ignore[misc]
    """A one-line text field. `changed` is called on typing and pasting, but not by `show`."""

    def __init__(
        self,
        parent: tk.Misc,
        placeholder: str = "",
        changed: Callable[[str], Any] = lambda _: None,
        width: int = 200,
        secret: bool = False,
    ) -> None:
        colours = look.colours
        super().__init__(
            parent,
            look.px(width),
            look.control_height,
            corner_radius=look.radius,
            border_width=look.px(1),
            fg_color=colours.field,
            border_color=colours.line,
            text_color=colours.text,
            placeholder_text=placeholder or None,
            placeholder_text_color=colours.muted,
            font=look.named_font("body"),
            show="•" if secret else "",
        )
        self._known, self._changed = "", changed
        self._entry.configure(selectbackground=colours.accent, selectforeground=colours.on_accent)
        self._entry.configure(font=look.font("body"))
        self._entry.grid_configure(padx=look.px(10))
        # Our bindings come after Tk's own, so that they see the text with the key in it.
        own, kind, *others = self._entry.bindtags()
        self._entry.bindtags((kind, own, *others))
        for event in ("<Key>", "<ButtonRelease-2>", "<<Paste>>", "<<Cut>>"):
            on_key(self, event, self._notice_change)
        _outline_on_focus(self, self)
        pass_focus(self._canvas, self._entry)

    def show(self, text: str) -> None:
        if text != self.get():
            self._known = text
            self._deactivate_placeholder()
            self._entry.delete(0, "end")
            self._entry.insert(0, text)
            if not has_focus(self):
                self._activate_placeholder()

    def suggest(self, placeholder: str) -> None:
        if placeholder != self.cget("placeholder_text"):
            self._placeholder_text = placeholder
            if self._placeholder_text_active:
                self._deactivate_placeholder()
                self._activate_placeholder()

    def _notice_change(self) -> None:
        if (text := self.get()) != self._known:
            self._known = text
            self._changed(text)


class Lines(Box):
    """Several lines of text, which can be edited if `changed` is given."""

    def __init__(
        self,
        parent: tk.Misc,
        height: int,
        changed: Callable[[str], Any] | None = None,
        role: Role = "body",
    ) -> None:
        super().__init__(parent)
        colours = look.colours
        self._known, self._changed = "", changed
        frame = ctk.CTkFrame(self, 1, 1, look.radius, look.px(1), fg_color=colours.field)
        frame.configure(border_color=colours.line)
        frame.place(relwidth=1, relheight=1)
        self.text = text = tk.Text(self, width=1, height=height, wrap="word", font=look.font(role))
        text.configure(bg=colours.field, fg=colours.text, insertbackground=colours.text)
        text.configure(selectbackground=colours.accent, selectforeground=colours.on_accent)
        text.configure(bd=0, highlightthickness=0, spacing2=look.px(2), spacing3=look.px(2))
        bar = Scrollbar(self, text.yview_moveto, colour=colours.field)
        bar.pack(side="right", fill="y", padx=(0, look.xs), pady=look.s)
        fill(text, padx=(look.px(10), 0), pady=look.s).configure(yscrollcommand=bar.set)
        on_key(text, "<Tab>", self._tab_out)
        if changed:
            text.configure(undo=True)
            on_key(text, "<<Modified>>", self.flush)
            _outline_on_focus(text, frame)
            pass_focus(frame, text)
        else:
            text.configure(state="disabled")

    def get(self) -> str:
        return self.text.get("1.0", "end-1c")

    def show(self, text: str) -> None:
        """Replace the text. A read-only box scrolls to the end, unless the user scrolled up."""
        if (text := valid_unicode(text)) == self._known:
            return
        top, bottom = self.text.yview() if self._known else (0.0, 1.0)
        self._known = text
        self.text.configure(state="normal")
        self.text.replace("1.0", "end", text)
        self.text.edit_reset()
        if not self._changed:
            self.text.configure(state="disabled")
            self.text.yview_moveto(1 if bottom >= 0.999 else top)

    def flush(self) -> None:
        """Call `changed` now for any edit. Tk's <<Modified>> event queues behind later keys."""
        self.text.edit_modified(False)
        if self._changed and (text := self.get()) != self._known:
            self._known = text
            self._changed(text)

    def _tab_out(self) -> str:
        self.tk.call("tk::TabToWindow", self.tk.call("tk_focusNext", self.text))
        return "break"


def _outline_on_focus(field: tk.Misc, frame: Any) -> None:
    on_key(field, "<FocusIn>", partial(frame.configure, border_color=look.colours.accent))
    on_key(field, "<FocusOut>", partial(frame.configure, border_color=look.colours.line))


class Bar(ctk.CTkProgressBar):  # type: ignore[misc]
    def __init__(self, parent: tk.Misc) -> None:
        super().__init__(parent, look.px(40), 2 * look.px(3), fg_color=look.colours.line)
        self._shown: tuple[float, str] | None = None
        self.show(0)

    def show(self, done: float | None, total: float | None = 1, colour: str | None = None) -> None:
        share = round(min(1, done / total), 3) if done and total else 0
        colour = (colour or look.colours.accent) if share else look.colours.line
        if (share, colour) != self._shown:
            self._shown = share, colour
            self.configure(progress_color=colour)
            self.set(share)
