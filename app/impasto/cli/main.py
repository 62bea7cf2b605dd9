"""The `impasto` command: lists the subcommands, runs one, and turns errors into messages."""

import atexit
import gc
import io
import sys
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from impasto import __version__
from impasto.cli import (
    adapter_files,
    captions,
    doctor,
    library,
    losses,
    machine,
    parts,
    pictures,
    projects,
    results,
    runs,
    scan,
    setup,
    sharing,
    training,
)
from impasto.cli.options import option
from impasto.cli.terminal import err, print_json, program
from impasto_system.errors import ImpastoError
from impasto_system.files import explaining_paths

TOPICS: dict[str, dict[str, Callable[..., None]]] = {
    "Training": {
        "demo": training.demo,
        "train": training.train,
        "project": projects.command,
        "plan": training.plan,
        "pause": training.pause,
        "resume": training.resume,
        "stop": training.stop,
        "status": training.status,
        "queue": training.queue,
        "relink": training.relink,
        "settings": training.settings,
    },
    "Your runs": {
        "show": runs.show,
        "find": runs.find,
        "compare": runs.compare,
        "change": runs.change,
        "note": runs.note,
        "rename": runs.rename,
        "delete": runs.delete,
    },
    "Pictures": {
        "scan": scan.command,
        "crop": parts.crop,
        "cut": parts.cut,
        "caption": pictures.caption,
        "captions": captions.command,
        "mask": pictures.mask,
        "losses": losses.command,
    },
    "Results": {
        "judge": results.judge,
        "sample": results.sample,
        "keep": results.keep,
        "export": results.export,
        "send": sharing.send,
        "publish": sharing.publish,
        "inspect": results.inspect,
    },
    "Adapter files": {
        "convert": adapter_files.convert,
        "combine": adapter_files.combine,
        "extract": adapter_files.extract,
    },
    "What you already have": {"models": library.models, "import": library.import_},
    "This machine": {
        "doctor": doctor.command,
        "setup": setup.command,
        "cache": machine.cache,
        "folders": machine.folders,
        "bench": machine.bench,
        "help": machine.help_,
    },
}
COMMANDS = {name: command for commands in TOPICS.values() for name, command in commands.items()}


class _ByTopic(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for topic, names in TOPICS.items():
            rows = [(name.ljust(8), self.commands[name].get_short_help_str(200)) for name in names]
            with formatter.section(topic):
                formatter.write_dl(rows)


def _root(
    context: typer.Context,
    version: Annotated[bool, option("--version", "Show the version.")] = False,
) -> None:
    """Train LoRAs for diffusion models on the graphics card you already have.

    With no command, it opens the window.
    """
    if version:
        print(f"Impasto {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        from impasto.gui.launch import open_window

        open_window()


def build_app(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        cls=_ByTopic,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(_root)
    for name in names:
        if isinstance(command := COMMANDS[name], typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    # Python would search every module for cycles as it exits, a fifth of a short command's time.
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A caption or a path must print whatever the console's code page.
            stream.reconfigure(errors="backslashreplace")
    # Building every parser takes a tenth of a second, and only the help needs them all.
    asked = [name for name in sys.argv[1:2] if name in COMMANDS and name != "help"]
    try:
        with explaining_paths():
            build_app(asked or (COMMANDS if sys.argv[1:] else []))(prog_name=program())
    except ImpastoError as error:
        err.print(f"Error: {error.cause}", style="red")
        err.print(error.remedy)
        if "--json" in sys.argv:
            print_json({"error": error})
        sys.exit(error.exit_status)
