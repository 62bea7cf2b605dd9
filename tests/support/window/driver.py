"""Uses the window as a person does: finds words on the screen, then clicks and types."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from PIL import Image, ImageGrab

WINDOW_SCRIPTS = Path(__file__).parent

T = TypeVar("T")
PICTURE = "<picture>"


class Shown(NamedTuple):
    text: str
    x: int
    y: int
    kind: str


@contextlib.contextmanager
def virtual_screen(width: int = 1366, height: int = 768) -> Iterator[str]:
    """Yields the name of the display."""
    reading, writing = os.pipe()
    options = ["-screen", "0", f"{width}x{height}x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(
        ["Xvfb", "-displayfd", str(writing), *options],
        pass_fds=[writing],
        stderr=subprocess.DEVNULL,
    ) as server:
        os.close(writing)
        try:
            with os.fdopen(reading) as number:
                yield f":{int(number.readline())}"
        finally:
            server.terminate()


class Driver:
    def __init__(self, display: str, script: Path | None = None, **variables: str) -> None:
        self._display = display
        self._environment = os.environ | {"DISPLAY": display} | variables
        self._xdotool("mousemove", 90, 400)
        self.process = subprocess.Popen(
            [sys.executable, script or WINDOW_SCRIPTS / "observed.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            text=True,
        )

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()

    def ask(self, question: str) -> Any:
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(question, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"The window ended with status {self.process.wait()}."
        return json.loads(answer)

    def shown(self, pattern: str = ".*") -> list[Shown]:
        """From the top left. `pattern` must match the whole of a text."""
        everything = sorted((Shown(*each) for each in self.ask("shown")), key=lambda s: (s.y, s.x))
        return [each for each in everything if re.fullmatch(pattern, each.text, re.DOTALL)]

    def until(self, condition: Callable[[], T], what: str = "", seconds: float = 30) -> T:
        deadline = time.monotonic() + seconds
        while not (outcome := condition()):
            if time.monotonic() > deadline:
                texts = [each.text for each in self.shown() if each.text not in ("", PICTURE)]
                raise AssertionError(f"No {what or condition} in {seconds} s. It shows {texts}")
            time.sleep(0.15)
        return outcome

    def see(self, pattern: str, seconds: float = 30) -> Shown:
        return self.until(lambda: self.shown(pattern), repr(pattern), seconds)[0]

    def click(self, pattern: str, holding: str = "") -> None:
        """Once it has come to rest."""
        place = self.see(pattern)
        while place != (place := self.see(pattern)):
            time.sleep(0.05)
        self.click_at(place.x, place.y, holding)

    def double_click(self, pattern: str) -> None:
        self.double_click_at(self.see(pattern))

    def double_click_at(self, place: Shown) -> None:
        self._xdotool("mousemove", place.x, place.y, "click", "--repeat", 2, "--delay", 40, 1)

    def right_click(self, place: Shown) -> None:
        self._xdotool("mousemove", place.x, place.y, "sleep", 0.03, "click", 3)

    def click_at(self, x: int, y: int, holding: str = "", pause: float = 0.03) -> None:
        down, up = ([f"key{way}", holding] if holding else [] for way in ("down", "up"))
        self._xdotool("mousemove", x, y, "sleep", pause, *down, "click", 1, *up)

    def drag(self, points: list[tuple[int, int]]) -> None:
        first, *others = (("mousemove", x, y, "sleep", 0.03) for x, y in points)
        self._xdotool(*first, "mousedown", 1, *(w for move in others for w in move), "mouseup", 1)

    def drop(self, *paths: Path) -> None:
        """Drag files from another program's window into the middle of this one."""
        command = [sys.executable, str(WINDOW_SCRIPTS / "drag_source.py")]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=self._environment, **pipes) as source:
            assert source.stdout is not None
            try:
                print(json.dumps(list(map(str, paths))), file=source.stdin, flush=True)
                x, y = map(int, source.stdout.readline().split())
                self._xdotool("mousemove", x, y, "mousedown", 1, "mousemove", x + 20, y)
                source.stdout.readline()
                # The target must have answered a move before the button is let go.
                for step in range(4):
                    self._xdotool("mousemove", 600 + step, 300, "sleep", 0.05)
                    self.ask("facts")
                self._xdotool("sleep", 0.2, "mouseup", 1)
                assert source.stdout.readline().strip() == "ended"
            finally:
                source.kill()

    def choose(self, menu: str, item: str) -> None:
        self.click(menu)
        self.until(lambda: any(s.kind == "Menu" for s in self.shown(item)), f"menu item {item}")
        self.click(item)

    def scroll(self, over: Shown, notches: int) -> None:
        button = 5 if notches > 0 else 4
        repeats = ("--repeat", abs(notches), "--delay", 15)
        self._xdotool("mousemove", over.x, over.y, "click", *repeats, button)

    def press(self, *keys: str) -> None:
        self._xdotool("key", "--delay", 30, *keys)

    def type(self, text: str) -> None:
        self._xdotool("type", "--delay", 6, "--", text)

    def give_path(self, path: Path) -> None:
        """In the file browser."""
        self.see("Show hidden files")
        self.press("ctrl+a")
        self.type(str(path))
        self.press("Return")

    def close(self) -> None:
        self.press("ctrl+q")
        assert self.process.wait(30) == 0

    def screenshot(self) -> Image.Image:
        width, height = self.ask("facts")["size"]
        return ImageGrab.grab((0, 0, width, height), xdisplay=self._display)

    def _xdotool(self, *arguments: object) -> None:
        command = ["xdotool", *map(str, arguments)]
        subprocess.run(command, env=self._environment, check=True, timeout=60)
