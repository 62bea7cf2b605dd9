"""Gives runs' checkpoints to the adapter tools as if they were files, and words their results."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from impasto.adapters.convert import Converted, Recipe, combine_adapters, convert_adapter
from impasto.adapters.extract import Extracted
from impasto.adapters.merge import Merged, merge_adapter
from impasto.adapters.metadata import KINDS
from impasto.adapters.shrink import percent
from impasto.adapters.targets import examples_of
from impasto.adapters.writing import exported_files
from impasto.models.specs import family_spec
from impasto.planning.adapter_start import start_file
from impasto.runs.checkpoints import Checkpoint, CheckpointMetadata
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import NOUNS, export_checkpoint, method_warning
from impasto.runs.phrases import size
from impasto.settings.overrides import changed
from impasto_system.errors import Refused
from impasto_system.files import refuse_to_replace
from impasto_system.progress import Reporter
from impasto_system.text import counted


@dataclass(frozen=True)
class Source:
    """An adapter file, or with a `step` a run's checkpoint: `last`, `best` or a number."""

    path: Path
    step: str | None = None
    weight: float = 1

    @property
    def name(self) -> str:
        return self.path.name if self.step else self.path.stem

    @property
    def folder(self) -> Path:
        return self.path if self.step else self.path.parent

    def checkpoint(self) -> Checkpoint | None:
        if not self.step:
            return None
        checkpoint = find_checkpoint(RunFolder.open(self.path), self.step)
        if (method := checkpoint.metadata.method) not in KINDS:
            cause = f"{self.name} has trained no adapter: its result is the {NOUNS[method]}."
            raise Refused(cause, "Choose a LoRA.")
        return checkpoint

    def as_file(self, scratch: Path) -> Path:
        """Return the file, or export the checkpoint into `scratch` without rounding it."""
        if not (checkpoint := self.checkpoint()):
            return self.path
        settings = changed(RunFolder(self.path).settings(), {"save": {"dtype": "fp32"}})
        file = Path(tempfile.mkdtemp(dir=scratch)) / f"{self.name}.safetensors"
        export_checkpoint(checkpoint, settings, file)
        return file


@dataclass(frozen=True)
class Order:
    """One adapter to convert, or several to combine."""

    sources: Sequence[Source]
    to: Path
    recipe: Recipe
    family: str | None = None
    overwrite: bool = False
    # Whether a file stands for the pair of experts' files that it is one of, as on the test bench.
    pairs_files: bool = False


def targets_of(order: Order) -> dict[str, Path]:
    """Return the file to write for each expert, or the only one under the key ""."""
    runs = _runs_in(order)
    experts: tuple[str, ...] = ()
    if order.pairs_files and order.family and not runs:
        spec, path = family_spec(order.family), order.sources[0].path
        pair = {start_file(path, spec, expert) for expert in spec.components.experts}
        experts = tuple(spec.components.experts) if len(pair) > 1 else ()
    return exported_files(order.to, next((each.experts for each in runs if each.experts), experts))


def _runs_in(order: Order) -> list[CheckpointMetadata]:
    return [each.metadata for source in order.sources if (each := source.checkpoint())]


def rework(order: Order, reporter: Reporter) -> list[Converted]:
    """Write the order's `targets_of`."""
    family = order.family or next((each.family for each in _runs_in(order)), None)
    targets, results = targets_of(order), []
    for to in targets.values():
        refuse_to_replace(to, order.overwrite, inputs=[each.path for each in order.sources])
    with tempfile.TemporaryDirectory(prefix="impasto-") as scratch:
        files = [source.as_file(Path(scratch)) for source in order.sources]
        for expert, to in targets.items():
            own = [start_file(f, family_spec(family), expert) if family else f for f in files]
            how = to, family, order.overwrite, order.recipe, reporter
            weighted = [(f, each.weight) for f, each in zip(own, order.sources, strict=True)]
            results.append(
                combine_adapters(weighted, *how) if own[1:] else convert_adapter(own[0], *how)
            )
    return results


def merge(source: Source, model: str, to: Path, overwrite: bool, reporter: Reporter) -> Merged:
    """Merge a file or a checkpoint into a model, with its weight as the strength."""
    if (checkpoint := source.checkpoint()) and checkpoint.metadata.experts:
        cause = f"{source.name} has an adapter for each expert."
        raise Refused(cause, "Export them, and merge each into the file of its expert.")
    with tempfile.TemporaryDirectory(prefix="impasto-") as scratch:
        file = source.as_file(Path(scratch))
        return merge_adapter(file, model, to, source.weight, overwrite, reporter)


def summary_of(result: Converted | Merged) -> str:
    """Say what a result is, and how much it holds."""
    if isinstance(result, Merged):
        return f"{counted(result.layers, 'layer')} merged into {family_spec(result.family).title}."
    told = f"Rank {result.rank}, {size(result.size)}."
    if not (loss := result.loss):
        return told
    whole = "difference between the models" if isinstance(result, Extracted) else "change"
    told += f" It keeps {percent(loss.kept)} of the {whole}."
    if percent(loss.worst_kept) != percent(1):
        # A large layer can lose the most, and still keep more of itself than the others do.
        own = f", which keeps {percent(loss.worst_kept)}" if loss.worst_kept < loss.kept else ""
        told += f" The most is lost in {loss.worst_layer}{own}."
    if isinstance(result, Extracted) and result.beyond_reach >= 0.001:
        beyond = percent(result.beyond_reach)
        told += f" No rank can hold the {beyond} that is in biases, norms and the like."
    return told


def warnings_of(result: Converted | Merged) -> list[str]:
    """List all that the user has to know about a result, the gravest first."""
    embeddings = result.embeddings and (
        f"The adapter's bundled embeddings were left out: {', '.join(result.embeddings)}. "
        "Keep the original file for those words."
    )
    if isinstance(result, Merged):
        fate = (
            "are not in that file and were left out, so it draws unlike the model with the adapter"
        )
        return [each for each in (_about(result.left_out, fate), embeddings) if each]
    fate = f"are not among those of {result.family} and were left out, so it may draw differently"
    warnings = (
        result.loss and result.loss.warning,
        isinstance(result, Extracted)
        and result.is_rounded
        and "A model is quantized, so its rounding counts as difference. Use 16-bit copies.",
        _about(result.left_out, fate),
        _about(result.comfyui_only, "are for a text encoder that only ComfyUI loads them into"),
        embeddings,
        result.diffs
        and f"It keeps {counted(result.diffs, 'diff tensor')} whole. ComfyUI applies such tensors; "
        "diffusers ignores most, or refuses the file. A copy without them loads in both.",
        method_warning(result.method, result.family),
    )
    return [each for each in warnings if isinstance(each, str) and each]


def _about(layers: Sequence[str], fate: str) -> str:
    return f"{len(layers)} layers {fate}: {examples_of(layers)}." if layers else ""
