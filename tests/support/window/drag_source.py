"""A small window at the screen's bottom left that offers files, as a file manager does.

It reads a JSON list of paths, and prints where it is, and when a drag begins and ends.
"""

import json
import sys
import tkinter as tk
from pathlib import Path

from tkinterdnd2 import COPY, DND_FILES, TkinterDnD

if __name__ == "__main__":
    root = TkinterDnD.Tk()
    root.geometry(f"60x40+0+{root.winfo_screenheight() - 40}")
    # As a source, tkdnd lets Tk take a list of URIs for numbers, and so sends a lone zero.
    root.tk.eval("proc ::tkdnd::xdnd::getFormatForType type {return UTF8_STRING}")
    label = tk.Label(root)
    label.pack(fill="both", expand=True)
    label.drag_source_register(1, DND_FILES)

    def offer(_):
        uris = tuple(Path(name).as_uri() for name in json.loads(sys.stdin.readline()))
        print("began", flush=True)
        return COPY, DND_FILES, uris

    label.dnd_bind("<<DragInitCmd>>", offer)
    label.dnd_bind("<<DragEndCmd>>", lambda _: print("ended", flush=True))
    root.wait_visibility()
    print(10, root.winfo_screenheight() - 20, flush=True)
    root.mainloop()
