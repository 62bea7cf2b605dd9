"""What the Tools page knows of a chosen adapter, and the work that it is given."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from impasto.adapters.matching import families_of
from impasto.adapters.metadata import KINDS
from impasto.adapters.reading import read_adapter
from impasto.gui.words import DOT
from impasto.models.specs import family_spec
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.reworking import Order, Source, rework
from impasto.runs.phrases import size


class Facts(NamedTuple):
    line: str
    rank: int
    # The families that a file may be for. Empty for a run, which knows its own.
    families: tuple[str, ...] = ()
    has_diffs: bool = False
    # A run's checkpoints.
    steps: tuple[int, ...] = ()


class Work(NamedTuple):
    """A call for a worker, which adds a reporter to the arguments."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    to: Path
    # What Try it puts on the test bench beside the result, and the model that it draws on.
    original: Source | None = None
    model: str = ""

    @classmethod
    def of(cls, order: Order) -> "Work":
        first, *others = order.sources
        return cls(rework, (order,), order.to, None if others else first)


def facts_of(source: Source) -> Facts:
    """Describe an adapter. This reads files, so it is no work for the Tk thread."""
    if checkpoint := source.checkpoint():
        known = checkpoint.metadata
        parts = family_spec(known.family).title, f"{KINDS[known.method]} of rank {known.rank}"
        steps = tuple(each.step for each in list_checkpoints(RunFolder(source.path)))
        return Facts(DOT.join((*parts, f"step {checkpoint.step:,}")), known.rank, steps=steps)
    file = read_adapter(source.path)
    file.without_diffs().require_usable()
    specs = families_of(file)
    titles = " or ".join(spec.title for spec in specs) or "No known family"
    parts = titles, f"{KINDS[file.method]} of rank {file.rank}"
    line = DOT.join((*parts, size(source.path.stat().st_size)))
    return Facts(line, file.rank, tuple(spec.name for spec in specs), bool(file.diffs))
