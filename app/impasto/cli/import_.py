"""`impasto import`"""

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.terminal import JsonFlag, out, print_json, reporting
from impasto_system.files import refuse_to_replace
from impasto_system.paths import quoted


def command(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A config of sd-scripts, kohya_ss, OneTrainer or ai-toolkit."
        ),
    ],
    destination: Annotated[
        Path, typer.Option("--out", metavar="CONFIG", help="The TOML file to write.")
    ],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Turn another trainer's config into Impasto's, and say what became of each setting."""
    from impasto.importers.import_config import import_config
    from impasto.importers.report import LEGEND, readable
    from impasto.settings.presets import write_preset

    file, path = file.expanduser().absolute(), destination.expanduser().absolute()
    with reporting() as reporter:
        imported = import_config(file, reporter)
    refuse_to_replace(path, overwrite, inputs=imported.files, verb="import")
    write_preset(path, imported.layer)
    if as_json:
        entries = [asdict(entry) for entry in imported.entries]
        about = {"tool": imported.tool, "like": imported.like, "missing": imported.missing}
        lead = {"differences": imported.differences, "config": str(path)}
        print_json(lead | about | {"settings": entries})
        return
    wrapper = textwrap.TextWrapper(
        out.width, "  ", "      ", break_long_words=False, break_on_hyphens=False
    )
    parts = readable(imported.entries, imported.differences)
    urgent = [part for part in parts if part.fate == "attention"]
    height = sum(len(wrapper.wrap(line)) for part in parts for line in part.lines)
    # A terminal shows the end, so what has scrolled out of it is said again.
    for part in [*parts, *urgent] if out.is_terminal and height > out.height // 2 else parts:
        out.print(part.heading, style="yellow" if part.fate == "attention" else "bold")
        for line in part.lines:
            out.print(wrapper.fill(line))
        out.print()
    options = {"model.source": f"--model {imported.like}", "data.folders": "--data FOLDER"}
    needed = "".join(f" {options[key]}" for key in imported.missing)
    out.print(f"Imported from {imported.tool} into {path}.\n{LEGEND}")
    headings = " and ".join(f'"{part.heading.partition(" (")[0]}"' for part in urgent)
    when = f"Read {headings} above. Then" if urgent else "To train"
    out.print(f"{when}: impasto train {quoted(path)}{needed}")
