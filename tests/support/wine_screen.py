"""Works a frozen window as its user would: it cannot be asked where its widgets are."""

import itertools
import subprocess
import time
from dataclasses import dataclass

import numpy as np
from PIL import ImageGrab
from skimage import measure

from installers.windows.toolchain import ROOT
from tests.support.waiting import wait_for

# Of the dark theme's main buttons.
ACCENT = (255, 180, 84)


@dataclass
class Screen:
    variables: dict[str, str]

    def xdotool(self, *arguments):
        command = ["xdotool", *map(str, arguments)]
        return subprocess.run(command, env=self.variables, capture_output=True, text=True).stdout

    def window(self, title):
        return self.xdotool("search", "--onlyvisible", "--name", title).strip()

    def screenshot(self, name):
        picture = ImageGrab.grab(xdisplay=self.variables["DISPLAY"])
        (ROOT / "build").mkdir(exist_ok=True)
        picture.save(ROOT / f"build/windows-{name}.png")
        return np.asarray(picture).astype(int)

    def pixels_of(self, colour, name):
        return np.abs(self.screenshot(name) - colour).max(axis=2) < 12

    def main_button(self, name, nth=0):
        """The top, left, bottom and right of the nth main button from the top, if it is there."""
        patches = measure.regionprops(measure.label(self.pixels_of(ACCENT, name)))
        # A progress bar has the same colour, and is thin.
        tall = (each.bbox for each in patches if each.area > 1500 and each.image.shape[0] > 25)
        return next(itertools.islice(tall, nth, None), None)

    def wait_for_main_button(self, name, nth=0):
        """Until it has stopped moving."""

        def is_at_rest():
            self.xdotool("mousemove", 90, 500)  # Under the pointer, a button has another colour.
            first = self.main_button(name, nth)
            time.sleep(2)
            return first == self.main_button(name, nth) and first

        return wait_for(is_at_rest, limit=1200)

    def click(self, x, y):
        self.xdotool("mousemove", x, y, "sleep", 0.3, "click", 1, "sleep", 0.5)

    def press_main_button(self, name, nth=0):
        top, left, bottom, right = self.wait_for_main_button(name, nth)
        self.click((left + right) // 2, (top + bottom) // 2)
        self.xdotool("mousemove", 90, 500)

    def press_button_after_main(self, name):
        top, _, bottom, right = self.wait_for_main_button(name)
        self.click(right + 40, (top + bottom) // 2)

    def enter(self, text):
        """In place of what the field holds."""
        self.xdotool("key", "Home", "shift+End")
        self.xdotool("type", "--delay", 60, text)
        self.screenshot("typed")
        self.xdotool("key", "Return")

    def answer_dialog(self, title, path):
        """Type a path into the system's dialog, whose field is near its lower right corner."""
        dialog = wait_for(lambda: self.window(title), pause=0.5)
        time.sleep(2)
        lines = self.xdotool("getwindowgeometry", "--shell", dialog).split()
        box = {name: int(value) for name, value in (line.split("=") for line in lines)}
        self.click(box["X"] + box["WIDTH"] - 200, box["Y"] + box["HEIGHT"] - 42)
        self.enter(path)
        wait_for(lambda: not self.window(title), pause=0.5)
