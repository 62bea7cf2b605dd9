"""The commands that make one adapter file from others, from a run, or from a fine-tune."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from impasto.cli.options import JsonFlag, OverwriteFlag, argument, option
from impasto.cli.terminal import err, out, print_json, reporting
from impasto_system.errors import Refused
from impasto_system.text import counted

if TYPE_CHECKING:
    from impasto.adapters.convert import Converted
    from impasto.runs.outputs.reworking import Source

OutOption = Annotated[
    Path | None, option("--out PATH", "A .safetensors file or a folder; else beside the input.")
]
FamilyOption = Annotated[
    str | None, option("--family NAME", "The model's family, where the file does not tell.")
]
StepOption = Annotated[
    str | None, option("--step STEP", "A run's checkpoint: last, best or a step number.")
]
NoDiffsFlag = Annotated[
    bool, option("--no-diffs", "Leave out diff and diff_b tensors, which only ComfyUI applies.")
]


def convert(
    file: Annotated[Path, argument("FILE", "An adapter's .safetensors file, or a run.")],
    destination: OutOption = None,
    rank: Annotated[
        int | None, option("--rank N", "Shrink it to this rank, and say what is lost.", min=1)
    ] = None,
    strength: Annotated[
        float, option("--strength NUMBER", "Fold this strength into the file, or merge at it.")
    ] = 1,
    blocks: Annotated[
        list[str] | None,
        option("--blocks RULES", "Fold in strengths by block, like double.0-5=0.5,text=0."),
    ] = None,
    model: Annotated[
        str | None, option("--merge MODEL", "Write this model with the adapter merged into it.")
    ] = None,
    step: StepOption = None,
    family: FamilyOption = None,
    drops_diffs: NoDiffsFlag = False,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Rewrite an adapter for ComfyUI and diffusers both, shrink it, or change its strengths.

    With --merge, add it to a model's weights instead.
    """
    from impasto.adapters.convert import Recipe
    from impasto.adapters.writing import file_to_write
    from impasto.runs.outputs.reworking import Order, rework

    if model and family:
        raise Refused("--family has no use with --merge: the model tells.", "Leave it out.")
    if model and (rank or blocks or drops_diffs):
        cause = "--merge takes the adapter as it is."
        raise Refused(cause, "Convert it with those options first, and then merge the result.")
    (source,) = _sources([file], step, [strength if model else 1])
    ending = f"rank-{rank}" if rank else "scaled" if blocks or strength != 1 else "converted"
    name = f"{source.name}-{'merged' if model else ending}.safetensors"
    to = file_to_write(destination or source.folder, name)
    if model:
        _merge(source, model, to, overwrite, as_json)
        return
    recipe = Recipe(strength, ",".join(blocks or ()), rank, keeps_diffs=not drops_diffs)
    with reporting() as reporter:
        results = rework(Order([source], to, recipe, family, overwrite), reporter)
    _report(results, as_json)


def combine(
    files: Annotated[list[Path], argument("FILE", "Two or more LoRA files, or runs.")],
    weights: Annotated[
        str, option("--weights NUMBERS", "One for each, like 1,0.5. All are 1 unless given.")
    ] = "",
    destination: OutOption = None,
    rank: Annotated[
        int | None, option("--rank N", "Shrink the result to this rank; else it is exact.", min=1)
    ] = None,
    step: StepOption = None,
    family: FamilyOption = None,
    drops_diffs: NoDiffsFlag = False,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Make one LoRA that draws as several do together."""
    from impasto.adapters.block_strengths import typed_strength
    from impasto.adapters.convert import Recipe
    from impasto.adapters.writing import file_to_write
    from impasto.runs.outputs.reworking import Order, rework
    from impasto.settings.values import split_list

    if len(files) < 2:
        raise Refused("There is only one LoRA to combine.", "Name two or more.")
    values = list(map(typed_strength, split_list(weights))) or [1] * len(files)
    if len(values) != len(files):
        cause = f"There are {len(files)} LoRAs, and --weights has {len(values)} numbers."
        raise Refused(cause, "Give one for each, with a point for decimals, like 1,0.5.")
    sources = _sources(files, step, values)
    to = file_to_write(destination or sources[0].folder, f"{sources[0].name}-combined.safetensors")
    recipe = Recipe(rank=rank, keeps_diffs=not drops_diffs)
    with reporting() as reporter:
        results = rework(Order(sources, to, recipe, family, overwrite), reporter)
    _report(results, as_json)


def extract(
    tuned: Annotated[str, argument("MODEL", "The fine-tune: a file, a folder or a hub id.")],
    base: Annotated[str, option("--base MODEL", "The model that it was trained from.")],
    destination: Annotated[
        Path | None, option("--out PATH", "A .safetensors file or a folder; else this folder.")
    ] = None,
    rank: Annotated[int | None, option("--rank N", "32 unless given.", min=1)] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a LoRA of the difference between a fine-tune and its base."""
    from impasto.adapters.extract import USUAL_RANK, extract_adapter, usual_name
    from impasto.adapters.writing import file_to_write

    to = file_to_write(destination or Path(), usual_name(tuned))
    with reporting() as reporter:
        result = extract_adapter(tuned, base, to, rank or USUAL_RANK, overwrite, reporter)
    _report([result], as_json)


def _sources(paths: list[Path], step: str | None, weights: list[float]) -> list["Source"]:
    from impasto.runs.folder import RunFolder
    from impasto.runs.history import find_run
    from impasto.runs.outputs.reworking import Source

    sources = []
    for given, weight in zip(paths, weights, strict=True):
        path = given.expanduser()
        is_a_name = not path.exists() and path.suffix.lower() != ".safetensors"
        if is_a_name or RunFolder.at(path).exists():
            sources.append(Source(find_run(path).path, step or "last", weight))
        else:
            sources.append(Source(path.absolute(), None, weight))
    if step and not any(source.step for source in sources):
        raise Refused("--step applies only to a run.", "Leave it out.")
    return sources


def _merge(source: "Source", model: str, to: Path, overwrite: bool, as_json: bool) -> None:
    from impasto.runs.outputs.reworking import merge, warnings_of

    with reporting() as reporter:
        result = merge(source, model, to, overwrite, reporter)
    if as_json:
        print_json({"model": to} | asdict(result))
        return
    out.print(f"{counted(result.layers, 'layer')} merged into {result.family}: {to}")
    for warning in warnings_of(result):
        err.print(warning)


def _report(results: list["Converted"], as_json: bool) -> None:
    from impasto.runs.outputs.reworking import summary_of, warnings_of

    warnings = list(dict.fromkeys(each for result in results for each in warnings_of(result)))
    if as_json:
        first, *_ = each = list(map(asdict, results))
        print_json(first | {"warning": " ".join(warnings) or None, "files": each})
        return
    for result in results:
        families = " or ".join(result.families)
        out.print(f"{counted(result.layers, 'layer')} for {families}: {result.adapter}")
        out.print(summary_of(result))
    for warning in warnings:
        err.print(warning)
