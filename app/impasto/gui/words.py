"""Figures and messages as the window words them."""

import re
import time
from pathlib import Path

from impasto.runs.phrases import size as size
from impasto.runs.state import Status

STATUS: dict[Status, str] = {
    "new": "Not started",
    "queued": "Waiting",
    "running": "Training",
    "paused": "Paused",
    "stopped": "Stopped",
    "finished": "Finished",
    "failed": "Failed",
}
DOT = "  ·  "
_SET_UP = r"`[^`]* setup(?: --(?:backend|gpu) \w+)*`"
_RESULTS = {"embedding": "embedding", "full": "model"}
# Nothing that is counted one by one comes near it.
_FEWEST_BYTES = 2**20
# The lower packages name commands; here the remedy is a button.
_IN_THE_WINDOW = (
    (r"`impasto relink [^`]*`", "More, Locate moved files"),
    (r"`impasto status` lists", "Runs shows"),
    (r"`impasto cache clear`", "Clear, on the System page,"),
    (r"`impasto resume [^`]*`", "Resume"),
    (r"goes on from step-0*(\d+)\.weights", r"goes on from step \1"),
    (r"(Its last lines|The details) are in .*?engine\.log\.", r"\1 are under Log."),
    (r" `impasto status [^`]*` says how it ended\.", ""),
    (r"`impasto pause [^`]*`", "Pause"),
    (r"Let `impasto caption` write them", "Have them written, under Captions"),
    (r", or replace it with --overwrite", ""),
    (r"in the window or with `impasto setup`, then look again", "under System, then Read again"),
    (r"`impasto scan`", "The Data page"),
    (
        r"Name a file, a folder, a Hugging Face id or .* will do\.",
        "Pick another, or add its folder under My models.",
    ),
    (r"with `impasto models add`", "under My models"),
    (r"`impasto import .* makes one of Impasto's from it", "Open it with Import"),
    (r"Give it to `impasto train`", "Open it under Presets"),
    (r"Run `impasto doctor`", "Look at the System page"),
    (r"`impasto doctor`", "the System page"),
    (r"(?<=\. )the System page|^the System page", "The System page"),
    (rf"Run {_SET_UP}", "Set it up on the System page"),
    (rf"run {_SET_UP}", "set it up on the System page"),
    (rf"with {_SET_UP}", "on the System page"),
    (r"lower data\.resolution", "lower data.resolution, under Train, Advanced"),
    (r"add `--set ([\w.]+)=(\w+)`", r"set \1 to \2 under Advanced"),
    (r"Name one, like --model sdxl", "Pick one from the list"),
    (r"Name a folder with --data", "Add a folder"),
    (
        r"paste it on the window's System page or put it in the \w+ variable",
        "paste it under System",
    ),
)


def plain(message: object) -> str:
    text = str(message)
    for pattern, replacement in _IN_THE_WINDOW:
        text = re.sub(pattern, replacement, text)
    return showable(text)


def showable(text: str) -> str:
    """A file's name need not be valid Unicode."""
    return text.encode(errors="replace").decode()


def percent(share: float) -> str:
    return f"{100 * share:.0f} %"


def progress(stage: str, done: int, total: int | None) -> str:
    if total and total > _FEWEST_BYTES:
        return f"{stage}: {size(done)} of {size(total)}"
    if total:
        return f"{stage}: {done:,} of {total:,}"
    return f"{stage}: {done:,}" if done else f"{stage}…"


def result_of(method: str, adapter: str = "LoRA") -> str:
    """What a run leaves. ComfyUI loads every kind of adapter as a LoRA."""
    return _RESULTS.get(method, adapter)


def when(moment: float) -> str:
    local = time.localtime(moment)
    if local[:3] == time.localtime()[:3]:
        return time.strftime("%H:%M", local)
    return f"{local.tm_mday} {time.strftime('%b', local)}"


def place(path: Path) -> str:
    is_at_home = path.is_relative_to(Path.home())
    return str(Path("~", path.relative_to(Path.home())) if is_at_home else path)
