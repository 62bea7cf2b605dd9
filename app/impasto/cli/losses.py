"""`impasto losses`: the pictures that a run found hardest."""

from pathlib import Path
from typing import Annotated

from impasto.cli.options import JsonFlag, RunArgument, option
from impasto.cli.terminal import out, print_json

_SHOWN = 20


def command(
    folder: RunArgument,
    everything: Annotated[bool, option("--all", f"List more than the worst {_SHOWN}.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List a run's pictures by their loss. The worst often have wrong captions."""
    from impasto.runs.history import find_run
    from impasto.runs.picture_losses import picture_losses

    run = find_run(folder)
    losses = picture_losses(run)
    if as_json:
        pictures = [
            {"folder": Path(root), "name": each.name, "caption": each.caption}
            | {"loss": loss, "seen": seen}
            for root, each, loss, seen in losses
        ]
        print_json({"run": run.path, "pictures": pictures})
        return
    has_several = len({each.root for each in losses}) > 1
    out.print("Loss   Seen  Picture", style="bold")
    for root, picture, loss, seen in losses if everything else losses[:_SHOWN]:
        prefix = f"{Path(root).name}/" if has_several else ""
        out.print(f"{loss:4.2f} {seen:6,}  {prefix}{picture.described}")
    if not everything and len(losses) > _SHOWN:
        out.print(f"And {len(losses) - _SHOWN:,} more, which --all lists.")
    out.print("\n1.00 is the run's usual loss at the same noise levels.")
