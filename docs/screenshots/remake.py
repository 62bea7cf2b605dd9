"""Remakes the screenshots from a real run: `python docs/screenshots/remake.py`.

Needs Linux with Xvfb and xdotool, the `train` extra, and about ten minutes on a CPU.
`--no-run` leaves out the run and its screenshots.
`--review FOLDER` also writes every page there, in both themes and at three sizes.
"""

import argparse
import math
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from impasto.dataset.synthetic import paint_sunsets
from impasto.gui.state.preferences import Preferences, Theme, load_preferences, save_preferences
from tests.support.train_page import choose_model, type_below
from tests.support.window.driver import PICTURE, Driver, virtual_screen

HERE = Path(__file__).parent
SHAPES = ((1024, 1024), (1200, 800), (800, 1100), (1400, 800), (1024, 1024), (1300, 1000))
SCREENS = {"1366": (1366, 768, 100), "1920x2": (1920, 1080, 200), "2732x2": (2732, 1536, 200)}


def capture(window: Driver, path: Path) -> None:
    window.click_at(4, 4)
    time.sleep(1.5)
    window.screenshot().save(path, optimize=True)


def capture_data(window: Driver) -> None:
    window.see("30 pictures in sunsets")
    window.press("Right", "Right")
    capture(window, HERE / "data.png")
    window.click("Paint mask")
    window.see("Brush")
    _, x, y, _ = window.see(PICTURE)
    angles = (math.tau * step / 24 for step in range(25))
    window.drag([(x + round(110 * math.cos(t)), y + round(110 * math.sin(t))) for t in angles])
    window.press("f")
    window.click_at(x, y)
    capture(window, HERE / "mask.png")
    window.click("Cancel")
    window.click("Discard")


def capture_bench(window: Driver) -> None:
    window.click("Try it")
    window.choose("Latest", "All")
    type_below(window, "Seeds", "1, 2, 3, 4")
    window.click("Generate")
    window.see("Unload the model", seconds=600)
    capture(window, HERE / "test.png")


def train_and_capture(pictures: Path, with_run: bool = True) -> None:
    paint_sunsets(pictures, 30, SHAPES)
    preferences = Preferences(theme="dark", welcomed=True)
    preferences.draft.add_folder(pictures)
    preferences.draft.values = {
        "train.steps": "120",
        "train.learning_rate": "0.003",
        "adapter.rank": "8",
    }
    preferences.draft.values |= {"save.every": "40", "sample.every": "40", "sample.steps": "12"}
    save_preferences(preferences)
    with virtual_screen(1366, 840) as display, Driver(display) as window:
        capture_data(window)
        window.click("Next: Train")
        choose_model(window, "DDPM")
        window.click("Style")
        window.see("About .* GiB", seconds=300)
        capture(window, HERE / "train.png")
        if with_run:
            window.click("Start training")
            window.see("Train longer", seconds=3600)
            capture(window, HERE / "runs.png")
            capture_bench(window)
        window.close()


def review(folder: Path, name: str, theme: Theme, screen: str, is_full: bool) -> None:
    width, height, percent = SCREENS[screen]
    preferences = load_preferences()[0]
    preferences.theme, preferences.scale_percent, preferences.welcomed = theme, percent, False
    save_preferences(preferences)
    with virtual_screen(width, height) as display, Driver(display) as window:

        def page(title: str, awaited: str) -> None:
            window.see(awaited)
            capture(window, folder / f"{name}-{theme}-{screen}-{title}.png")

        page("setup", "Ready to train")
        window.press("ctrl+1")
        page("data", ".* pictures in .*" if is_full else "Choose a folder")
        window.press("ctrl+2")
        page("train", "About .* GiB" if is_full else "Start training")
        window.click("Advanced")
        page("advanced", "model.source")
        window.press("ctrl+6")
        page("system", "Ready to train.*")
        window.press("ctrl+3")
        page("runs", "Train longer" if is_full else "No runs yet")
        if is_full:
            window.click("Samples")
            window.until(lambda: not window.shown("Training loss"))
            page("samples", PICTURE)
            sample = window.shown(PICTURE)[2]
            window.click_at(sample.x, sample.y)
            page("viewer", "Close")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--review", type=Path, metavar="FOLDER")
    either.add_argument("--no-run", action="store_true")
    options = parser.parse_args()
    folder = options.review
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("empty", "full"):
            os.environ["IMPASTO_HOME"] = str(Path(scratch, name))
            if name == "full":
                train_and_capture(Path(scratch, "sunsets"), not options.no_run)
            for screen in SCREENS if folder else ():
                folder.mkdir(parents=True, exist_ok=True)
                review(folder, name, "dark", screen, name == "full")
                review(folder, name, "light", screen, name == "full")


if __name__ == "__main__":
    main()
