"""The commands about this machine, apart from `doctor` and `setup`, which have their own files."""

import difflib
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from impasto.cli.options import JsonFlag, SetOption, argument, listing_group, option
from impasto.cli.terminal import out, print_json, reporting
from impasto_system.errors import Refused

# The undo history is listed with the cache. It cannot be rebuilt, so it is cleared only by name.
_UNDO = "undo"


def list_cache(as_json: JsonFlag = False) -> None:
    """Show each part with its size."""
    from impasto.dataset.editing.journal import histories_folder
    from impasto.machine.cache import PARTS, folder_bytes
    from impasto.runs.phrases import size
    from impasto_system.home import cache_folder

    rows = [(name, part.size(), part.holds) for name, part in PARTS.items()]
    rows.append((_UNDO, folder_bytes(histories_folder()), "Earlier captions and masks, for undo"))
    if as_json:
        parts = [{"name": name, "bytes": count, "holds": holds} for name, count, holds in rows]
        print_json({"folder": cache_folder(), "parts": parts})
        return
    out.print(f"The cache is in {cache_folder()}.")
    for name, count, holds in rows:
        out.print(f"  {name:9}{size(count):>10}  {holds}")
    out.print(f"`impasto cache clear` deletes all but {_UNDO}, which costs only time.")


cache = listing_group(
    "Show how much room the cache and the undo history take, or free it.", list_cache
)


@cache.command()
def clear(
    parts: Annotated[
        list[str] | None, argument("PART", "As listed. All but undo, unless given.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Delete what can be made again. Pictures, models and runs stay."""
    from impasto.dataset.editing.journal import forget_changes
    from impasto.machine.cache import PARTS, clear_cache

    chosen = set(parts or PARTS)
    if unknown := sorted(chosen - {*PARTS, _UNDO}):
        cause = f"The cache has no part {unknown[0]}."
        raise Refused(cause, f"Name any of {', '.join(PARTS)} and {_UNDO}.")
    if chosen - {_UNDO}:
        clear_cache(chosen - {_UNDO})
    if _UNDO in chosen:
        forget_changes()
    list_cache(as_json)


def list_folders(as_json: JsonFlag = False) -> None:
    """Show where they are, and the size of each downloaded model."""
    from impasto.machine.moving import model_sizes, whereabouts
    from impasto.runs.phrases import size
    from impasto_system.places import MOVABLE

    found = {what: whereabouts(what) for what in MOVABLE}
    if as_json:
        about = {what: asdict(each) for what, each in found.items()}
        print_json(about | {"model_bytes": model_sizes()})
        return
    for what, each in found.items():
        out.print(f"{what:7}{each.folder}")
        if each.warning:
            out.print(f"{'':7}{each.warning}")
        for hub_id, count in model_sizes().items() if what == "models" else ():
            out.print(f"{'':7}{size(count):>10}  {hub_id}")


folders = listing_group("Show where the models and the cache are, or move them.", list_folders)


@folders.command()
def move(
    what: Annotated[Literal["models", "cache"], argument("WHAT", "models or cache.")],
    folder: Annotated[
        Path | None, argument("DIR", "Gets a folder impasto-models or impasto-cache.")
    ] = None,
    usual: Annotated[bool, option("--usual", "Move it back to its usual place.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Move the models or the cache. If that is interrupted, the same command finishes it."""
    from impasto.machine.moving import move_folder

    if usual == bool(folder):
        raise Refused("It takes one place to move to.", "Name a folder, or use --usual.")
    with reporting() as reporter:
        move_folder(what, folder, reporter)
    list_folders(as_json)


def bench(
    family: Annotated[str, option("--family NAME", "A family, like sdxl, or a catalog model.")],
    size: Annotated[
        Literal["tiny", "full"], option("--size", "full is the published architecture.")
    ] = "full",
    whole_run: Annotated[
        bool, option("--whole-run", "Time a default run on 24 photos, stage by stage.")
    ] = False,
    assignments: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the real training loop on random weights. Downloads nothing."""
    from impasto.cli.follow import run_training
    from impasto.machine.bench import bench_settings, measure
    from impasto.machine.whole_run import time_whole_run, whole_run_settings
    from impasto.runs import history
    from impasto.runs.events import EventReader
    from impasto.runs.folder import RunFolder
    from impasto.runs.phrases import describe_plan
    from impasto.settings.overrides import parse_assignments

    changes = parse_assignments(assignments or [])
    with tempfile.TemporaryDirectory(prefix="impasto-bench-", ignore_cleanup_errors=True) as name:
        if whole_run:
            overrides = whole_run_settings(family, size, changes)
        else:
            overrides = bench_settings(family, size, changes, Path(name))
        run, began = RunFolder.at(Path(name) / "run"), time.time()
        try:
            state, ended = run_training(run, overrides), time.time()
            result = measure(run, state)
            if whole_run:
                result |= time_whole_run(EventReader(run.events).read(), began, ended)
        finally:
            history.forget(run)
    if as_json:
        print_json(result | {"family": family, "size": size})
        return
    out.print(
        f"{result['ms_per_step']:.1f} ms a step in {result['peak_gib']:.1f} GiB on "
        f"{result['device']}: batch {result['batch_size']}, {result['resolution']} px, "
        f"rank {result['rank']}, {describe_plan(result['plan'])}"
    )
    if whole_run:
        out.print(
            f"{result['wall_s']:.0f} s for {result['steps']} steps and {result['samples']} "
            f"samples, with the first step after {result['first_step_s']:.0f} s:"
        )
        for stage, seconds in result["stages"].items():
            out.print(f"  {stage:28}{seconds:8.1f} s")


def help_(
    context: typer.Context,
    names: Annotated[list[str] | None, argument("COMMAND", "Such as train.")] = None,
) -> None:
    """List the commands, or explain one."""
    shown = context.find_root()
    for name in names or ():
        below = getattr(shown.command, "commands", {})
        if name not in below:
            nearest = difflib.get_close_matches(name, below, n=1)
            raise Refused(
                f"{shown.command_path} has no command {name}.",
                f"Did you mean {nearest[0]}?" if nearest else "`impasto help` lists the commands.",
            )
        shown = type(shown)(below[name], parent=shown, info_name=name)
    print(shown.get_help())
