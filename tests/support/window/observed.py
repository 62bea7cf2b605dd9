"""The real `impasto` window, which also says on request what it shows and where.

It only looks. Every click and key comes from outside, through the X server.
"""

import faulthandler
import json
import locale
import os
import sys
import threading
import time
import tkinter as tk
from collections.abc import Iterator
from typing import Any

_BEAT_MS = 5
Shown = tuple[str, int, int, str]


class Observer:
    def __init__(self, root: tk.Tk) -> None:
        self._root = root
        self._beat: tuple[float, float] | None = None
        self._longest = [0.0, 0.0]
        root.tk.createfilehandler(sys.stdin, tk.READABLE, self._answer)

    def _answer(self, *_: object) -> None:
        if not (question := sys.stdin.readline().strip()):
            os._exit(1)
        self._note_beat()
        self._root.update_idletasks()
        self._note_beat()
        print(json.dumps(getattr(self, question)()), flush=True)
        self._beat = self._beat and (time.monotonic(), time.thread_time())

    def shown(self) -> list[Shown]:
        grab = self._root.tk.splitlist(self._root.tk.call("grab", "current"))
        return list(self._walk(str(grab[0]) if grab else "."))

    def facts(self) -> dict[str, Any]:
        return {
            "modules": sorted({name.partition(".")[0] for name in sys.modules}),
            "size": [self._root.winfo_width(), self._root.winfo_height()],
            "place": [self._root.winfo_rootx(), self._root.winfo_rooty()],
            "background": tk.Misc.cget(self._root, "bg"),
        }

    def clipboard(self) -> str:
        return self._root.clipboard_get()

    def longest_block(self) -> list[float]:
        """Seconds on the clock, and of this thread's CPU, since it was last asked."""
        if self._beat is None:
            self._beat = time.monotonic(), time.thread_time()
            self._keep_beating()
        longest, self._longest = self._longest, [0.0, 0.0]
        return longest

    def _keep_beating(self) -> None:
        self._note_beat()
        self._root.after(_BEAT_MS, self._keep_beating)

    def _note_beat(self) -> None:
        if self._beat:
            before, self._beat = self._beat, (time.monotonic(), time.thread_time())
            spans = zip(self._longest, before, self._beat, strict=True)
            self._longest = [max(longest, now - then) for longest, then, now in spans]

    def _walk(self, path: str) -> Iterator[Shown]:
        call, split = self._root.tk.call, self._root.tk.splitlist
        if not int(call("winfo", "viewable", path)):
            return
        kind = str(call("winfo", "class", path))
        for text, left, top in self._texts(path, kind):
            # What is covered or scrolled away is not shown.
            if str(call("winfo", "containing", left, top)) == path:
                window = call("winfo", "class", call("winfo", "toplevel", path))
                yield str(text).strip(), left, top, "Menu" if str(window) == "Popup" else kind
        for child in split(call("winfo", "children", path)):
            yield from self._walk(str(child))

    def _texts(self, path: str, kind: str) -> list[tuple[Any, int, int]]:
        call = self._root.tk.call
        x, y, width, height = (
            int(call("winfo", what, path)) for what in ("rootx", "rooty", "width", "height")
        )
        found = []
        if kind == "Label":
            found = [(call(path, "cget", "-text"), x + min(width, 40) // 2, y + height // 2)]
        elif kind == "Entry":
            found = [(call(path, "get"), x + width - 5, y + height // 2)]
        elif kind == "Text":
            found = [(call(path, "get", "1.0", "end-1c"), x + width - 5, y + height - 5)]
        elif kind == "Canvas":
            found = list(self._canvas_items(path, x, y))
        return found

    def _canvas_items(self, path: str, x: int, y: int) -> Iterator[tuple[Any, int, int]]:
        call, split = self._root.tk.call, self._root.tk.splitlist
        if "ctk" in path.rpartition(".")[2]:
            return
        for item in split(call(path, "find", "all")):
            kind, box = str(call(path, "type", item)), split(call(path, "bbox", item))
            if kind in ("text", "image") and box:
                left, top, right, bottom = map(int, box)
                text = call(path, "itemcget", item, "-text") if kind == "text" else "<picture>"
                yield text, x + (left + right) // 2, y + (top + bottom) // 2


class _MainThreadOnly:
    """Stands before Tk's interpreter, and ends the process if another thread calls it."""

    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter

    def __getattr__(self, name: str) -> Any:
        if threading.current_thread() is not threading.main_thread():
            print(f"Tk's {name} was called from another thread.", file=sys.stderr, flush=True)
            os._exit(70)
        return getattr(self._interpreter, name)


def main() -> None:
    from impasto.cli.main import main as impasto

    faulthandler.enable()

    load, loop = tk.Tk._loadtk, tk.Misc.mainloop  # type: ignore[attr-defined]

    def load_guarded(root: Any) -> None:
        load(root)
        root.tk = _MainThreadOnly(root.tk)

    def loop_observed(root: Any, n: int = 0) -> None:
        Observer(root)
        loop(root, n)

    if os.environ.get("OBSERVE_THREADS"):
        tk.Tk._loadtk = load_guarded  # type: ignore[attr-defined]
    tk.Misc.mainloop = loop_observed  # type: ignore[method-assign,assignment]
    locale.setlocale(locale.LC_ALL, "")
    sys.argv = ["impasto"]
    impasto()


if __name__ == "__main__":
    main()
