"""What is asked of the test bench, as it was typed."""

import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from impasto.adapters.block_strengths import typed_strength
from impasto.settings.overrides import BadSetting
from impasto.settings.prompts import sample_value
from impasto.settings.values import FilePath, has_commas_in_numbers, split_list

# Read as lists, "0,8" and "1,2" would each be two strengths.
_DECIMAL_COMMA = re.compile(r"(?<![\d.,])[01],(?:[2-9]|\d\d)(?![\d.,])")


class Entry(BaseModel):
    """A run or an adapter file to try."""

    path: FilePath
    # A run's checkpoints: each is `last`, `best`, `all` or a step.
    steps: list[str] = ["last"]
    # Strengths by block, as `adapters/block_strengths.py` reads them.
    blocks: str = ""

    @property
    def is_file(self) -> bool:
        return self.path.suffix.lower() == ".safetensors"


class BenchForm(BaseModel):
    """An empty field takes the first run's value. An error's `key` is the name of its field."""

    entries: list[Entry] = []
    # The base model of adapter files. The first run's, if there is one.
    model: str = ""
    strengths: str = ""
    prompts: list[str] = []
    negative: str = ""
    seeds: str = ""
    width: str = ""
    height: str = ""
    steps: str = ""
    guidance: str = ""
    shows_base: bool = True

    def add(self, path: Path, step: str | None = None) -> None:
        if all(entry.path != path for entry in self.entries):
            self.entries.append(Entry(path=path, steps=[step or "last"]))

    def replace(self, path: Path, new: Path | None) -> None:
        """Follow a run that was renamed, or with None take off one that was deleted."""
        for entry in self.entries:
            if new and entry.path.is_relative_to(path):
                entry.path = new / entry.path.relative_to(path)
        self.entries = [entry for entry in self.entries if entry.path != path]

    def strength_values(self, usual: Sequence[float] = (1,)) -> list[float]:
        words = split_list(self.strengths)
        if _DECIMAL_COMMA.search(self.strengths) or has_commas_in_numbers(self.strengths):
            advice = "Write it like 0.8, and put a space after each comma of a list."
            raise BadSetting("strengths", "A strength has a decimal comma.", advice)
        return list(dict.fromkeys(map(typed_strength, words))) or list(usual)

    def seed_values(self) -> list[int]:
        seeds = (sample_value("seed", word, "seeds", "The seed") for word in split_list(self.seeds))
        return list(dict.fromkeys(int(seed or 0) for seed in seeds))

    def sample_changes(self) -> dict[str, float]:
        """Return the `sample` settings that the form sets."""
        titles = {"width": "The width", "height": "The height", "steps": "Steps", "guidance": "CFG"}
        values = {
            name: sample_value(name, text, name, title)
            for name, title in titles.items()
            if (text := getattr(self, name).strip())
        }
        return {name: value for name, value in values.items() if value is not None}
