"""`impasto settings`"""

import textwrap
from typing import Annotated

import typer

from impasto.cli.terminal import out
from impasto_system.errors import Refused


def command(
    search: Annotated[
        str, typer.Argument(metavar="WORD", help="Show only those that mention this.")
    ] = "",
) -> None:
    """List what --set and a config file can change."""
    from impasto.settings.fields import form_fields

    found = [field for field in form_fields().values() if field.matches(search)]
    if not found:
        raise Refused(f"No setting mentions {search!r}.", "Leave it out to see them all.")
    for field in found:
        choices = f"  ({', '.join(field.choices)})" if field.choices else ""
        out.print(f"{field.key}{f' = {field.default}' if field.default else ''}{choices}")
        out.print(textwrap.indent(textwrap.fill(field.explanation, 76), "    "))
