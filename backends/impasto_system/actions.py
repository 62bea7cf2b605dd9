"""Suggested fixes for an error, as data that the CLI and the GUI each phrase in their own way."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from impasto_system.paths import quoted_if_need_be

Kind = Literal[
    "cache clear", "caption", "crop", "cut", "doctor", "export", "import", "judge", "models",
    "models add", "models fetch", "pause", "queue", "relink", "resume", "scan", "setup", "status",
    "stop", "train", "convert", "option", "set", "log",
]  # fmt: skip
# Every other kind is the command of that name.
_IN_A_TERMINAL: dict[Kind, str] = {"option": "use {}", "set": "add `--set {}`", "log": "read {}"}


@dataclass(frozen=True)
class Action:
    """A suggested fix. `purpose` completes the words "To ...", as in "go on from step 100"."""

    purpose: str
    kind: Kind
    # The command's arguments, the option, the KEY=VALUE to set, or the log's path.
    arguments: tuple[str, ...] = ()

    def __str__(self) -> str:
        """Format the action for a terminal or a log."""
        if self.kind in _IN_A_TERMINAL:
            return self.sentence(_IN_A_TERMINAL[self.kind].format(" ".join(self.arguments)))
        words = ["impasto", self.kind, *(quoted_if_need_be(each) for each in self.arguments)]
        return self.sentence(f"run `{' '.join(words)}`")

    def sentence(self, way: str) -> str:
        """Format the action as a sentence, with a front end's own instruction as `way`."""
        return f"To {self.purpose}, {way}."


def action(purpose: str, kind: Kind, *arguments: str | Path | int) -> Action:
    return Action(purpose, kind, tuple(map(str, arguments)))
