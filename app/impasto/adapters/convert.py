"""Writes adapters in the form of our own exports: as they are, or scaled, combined and shrunk."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.adapters.combine import combined
from impasto.adapters.loaded import LoadedAdapter, load_adapters, save_adapter
from impasto.adapters.shrink import Loss, require_rank, shrunk
from impasto.adapters.strengths import at_strength
from impasto_system.errors import Refused
from impasto_system.files import refuse_to_replace
from impasto_system.progress import SILENT, Reporter


@dataclass(frozen=True)
class Recipe:
    """What is done to an adapter on its way. The default changes nothing."""

    strength: float = 1
    # As `strengths_of` reads them.
    blocks: str = ""
    rank: int | None = None
    keeps_diffs: bool = True


_UNCHANGED = Recipe()


@dataclass(frozen=True)
class Converted:
    """What was written, and what it could not keep."""

    adapter: Path
    size: int
    family: str
    # Every family that the input fits. Converting for any of them gives the same tensors.
    families: list[str]
    method: str
    rank: int
    layers: int
    # The layers that this family does not have.
    left_out: list[str]
    # The layers that ComfyUI applies and diffusers ignores.
    comfyui_only: list[str]
    # The tokens of bundled embeddings, which are left out: diffusers refuses a file that has any.
    embeddings: tuple[str, ...]
    # The number of ComfyUI's `diff` and `diff_b` tensors in it.
    diffs: int
    # None if the result is exact.
    loss: Loss | None


def convert_adapter(
    path: Path,
    to: Path,
    family: str | None,
    overwrite: bool,
    recipe: Recipe = _UNCHANGED,
    reporter: Reporter = SILENT,
) -> Converted:
    refuse_to_replace(to, overwrite, inputs=[path], verb="convert")
    reporter.progress("Reading")
    (adapter,) = load_adapters([path], family)
    if recipe.rank and recipe.rank >= adapter.rank:
        adapter.require_lora("shrunk")
        raise Refused(f"{path.name} has rank {adapter.rank} already.", "Ask for a lower one.")
    return _follow(recipe, adapter, to, reporter)


def combine_adapters(
    weighted: Sequence[tuple[Path, float]],
    to: Path,
    family: str | None,
    overwrite: bool,
    recipe: Recipe = _UNCHANGED,
    reporter: Reporter = SILENT,
) -> Converted:
    paths, weights = zip(*weighted, strict=True)
    refuse_to_replace(to, overwrite, inputs=paths, verb="combine")
    reporter.progress("Reading")
    adapter = combined(load_adapters(paths, family), weights)
    if recipe.rank and recipe.rank >= adapter.rank:
        recipe = replace(recipe, rank=None)
    return _follow(recipe, adapter, to, reporter)


def write_result(
    adapter: LoadedAdapter, to: Path, loss: Loss | None, reporter: Reporter
) -> Converted:
    reporter.progress("Writing")
    save_adapter(adapter, to)
    return Converted(
        adapter=to,
        size=to.stat().st_size,
        family=adapter.spec.full_name,
        families=[each.full_name for each in adapter.specs],
        method=adapter.method,
        rank=adapter.rank,
        layers=len(adapter.layers),
        left_out=list(adapter.left_out),
        comfyui_only=adapter.comfyui_only,
        embeddings=adapter.embeddings,
        diffs=len(adapter.diffs),
        loss=loss,
    )


def _follow(recipe: Recipe, adapter: LoadedAdapter, to: Path, reporter: Reporter) -> Converted:
    if adapter.diffs and not recipe.keeps_diffs:
        history = (*adapter.history, "Its diff tensors were left out.")
        adapter = replace(adapter, diffs={}, history=history)
    adapter, loss = at_strength(adapter, recipe.strength, recipe.blocks), None
    if recipe.rank is not None:
        require_rank(recipe.rank)
        adapter, loss = shrunk(adapter, recipe.rank, reporter)
    return write_result(adapter, to, loss, reporter)
