"""The commands are listed alike, and listing them loads nothing that is slow."""

import subprocess
import sys

import typer

from impasto.cli.main import COMMANDS, build_app


def with_subcommands(command):
    yield command
    for each in getattr(command, "commands", {}).values():
        yield from with_subcommands(each)


def test_json_is_the_last_option_of_every_command():
    for command in with_subcommands(typer.main.get_command(build_app(COMMANDS))):
        options = [each.opts[0] for each in command.params if not each.hidden]
        assert "--json" not in options[:-1], command.name


def test_starting_imports_no_heavy_library():
    heavy = "{'numpy', 'pydantic', 'PIL', 'tkinter', 'huggingface_hub'}"
    code = f"import sys, impasto.cli.main; sys.exit(sorted({heavy} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)
