"""What the user has typed for one piece of work."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from impasto.runs.starting.relinking import moved_path, normalised
from impasto.runs.testbench.form import BenchForm
from impasto.settings.form import SettingsForm
from impasto.settings.paths import FOLDER_PATH_OPTIONS, PATH_KEYS
from impasto_system.errors import Refused


class Work(BaseModel):
    # Unknown keys are kept, so that opening an older release does not lose a newer one's.
    model_config = ConfigDict(extra="allow")

    train: SettingsForm = Field(default_factory=SettingsForm)
    bench: BenchForm = Field(default_factory=BenchForm)

    def with_paths(self, change: Callable[[str], str]) -> Self:
        """Return a copy in which every path is replaced by `change(path)`."""
        work = self.model_copy(deep=True)
        values = work.train.values

        def change_lines(text: str) -> str:
            return "\n".join(map(change, text.split("\n")))

        for key in PATH_KEYS & values.keys():
            values[key] = change_lines(values[key])
        for folder in work.train.folders:
            folder.path = change(folder.path)
            for name in FOLDER_PATH_OPTIONS & folder.options.keys():
                folder.options[name] = change_lines(folder.options[name])
        work.bench.model = change(work.bench.model)
        for entry in work.bench.entries:
            entry.path = Path(change(str(entry.path)))
        return work

    def rebased(self, old: str | Path, new: Path) -> Self:
        """Return a copy in which the paths that began with `old` begin with `new`."""
        return self.with_paths(lambda path: moved_path(path, str(old), new))

    def relinked(self, old: str, new: Path) -> Self:
        """Like `rebased`, for paths that were typed: it refuses those that lead nowhere."""
        if not (new := normalised(new)).exists():
            raise Refused(f"{new} does not exist.", "Check the path.")
        if (work := self.rebased(old, new)) == self:
            raise Refused(f"No path of the project begins with {old}.", "Check the path.")
        return work
