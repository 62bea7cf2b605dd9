"""`impasto inspect`"""

import re
from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.terminal import JsonFlag, out, print_json


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .safetensors file.")],
    as_json: JsonFlag = False,
) -> None:
    """Show what an adapter, an embedding or a model is, and all that its header tells others."""
    from impasto.models.library import locate
    from impasto.runs.outputs.inspect import inspect_file

    facts = inspect_file(locate(file))
    if as_json:
        print_json(facts)
        return
    family, obstacle = " or ".join(facts.pop("families")) or "unknown", facts.pop("obstacle")
    settings, disclosed = facts.pop("settings"), facts.pop("discloses")
    alpha_from = facts.pop("alpha_from", None)
    is_scaled = alpha_from and facts["alpha"] != facts["rank"]
    if "parameters" in facts:
        facts["parameters"] = f"{facts['parameters']:,}"
    facts["tags"] = [tag for tag in facts.get("tags", ()) if tag not in facts["triggers"]]
    if facts.get("alpha"):
        facts["alpha"] = f"{facts['alpha']:g}"
    if sides := re.findall(r"\d+", settings.get("resolution", "")):
        settings["resolution"] = " x ".join(sides) + " px"
    words = {name: facts.pop(name) for name in ("triggers", "tags")}
    lines = {"kind": facts["kind"], "family": family} | facts | disclosed | words | settings
    for name, value in lines.items():
        if value:
            text = ", ".join(value) if isinstance(value, list) else value
            out.print(f"{name.replace('_', ' ').capitalize():14} {text}")
    if is_scaled:
        out.print(
            f"Its alpha is in its {alpha_from}, and a program that reads only its tensors applies "
            "it at another strength. `impasto convert` writes a file with the scale in it."
        )
    if obstacle:
        out.print(f"It cannot be converted or trained further, since it holds {obstacle}.")
