"""The `impasto` command: finds the subcommand, and turns errors into messages."""

import importlib
import io
import keyword
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from impasto import __version__
from impasto.cli.terminal import err, print_json, program
from impasto_system.errors import ImpastoError
from impasto_system.files import explaining_paths

# Each is a module here with a `command`. They import what is slow inside that function.
TOPICS = {
    "Training": [
        "demo",
        "train",
        "plan",
        "pause",
        "resume",
        "stop",
        "status",
        "queue",
        "relink",
        "settings",
    ],
    "Pictures": ["scan", "caption", "captions", "mask"],
    "Results": ["judge", "sample", "keep", "export", "inspect", "convert"],
    "What you already have": ["models", "import"],
    "This machine": ["doctor", "setup", "cache", "bench", "help"],
}
COMMANDS = [name for names in TOPICS.values() for name in names]


class _ByTopic(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for topic, names in TOPICS.items():
            shown = {name: self.commands[name] for name in names if name in self.commands}
            with formatter.section(topic):
                formatter.write_dl(
                    [(name.ljust(8), each.get_short_help_str(200)) for name, each in shown.items()]
                )


def _show_version(asked: bool) -> None:
    if asked:
        print(f"Impasto {__version__}")
        raise typer.Exit


def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train LoRAs for diffusion models on the graphics card you already have.

    With no command, it opens the window.
    """
    if context.invoked_subcommand is None:
        from impasto.gui.launch import open_window

        open_window()


def build_app(names: list[str]) -> typer.Typer:
    app = typer.Typer(
        cls=_ByTopic,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(_root)
    for name in names:
        module = f"{name}_" if keyword.iskeyword(name) else name
        command = importlib.import_module(f"impasto.cli.{module}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A caption or a path must print whatever the console's code page.
            stream.reconfigure(errors="backslashreplace")
    # Only the one that is asked for is imported, but `help` shows the others.
    asked = [name for name in sys.argv[1:2] if name in COMMANDS and name != "help"]
    try:
        with explaining_paths():
            build_app(asked or (COMMANDS if sys.argv[1:] else []))(prog_name=program())
    except ImpastoError as error:
        err.print(f"Error: {error.cause}", style="red")
        err.print(error.remedy)
        if "--json" in sys.argv:
            print_json({"error": {"cause": error.cause, "remedy": error.remedy}})
        sys.exit(error.exit_status)
