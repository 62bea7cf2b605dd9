"""`impasto train`"""

from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.options import (
    AllowMissingFlag,
    ConfigArgument,
    DetachFlag,
    GpusOption,
    ModelOption,
    SetOption,
    gpu_settings,
)
from impasto.cli.terminal import JsonFlag
from impasto_system.errors import Refused


def command(
    config: ConfigArgument = None,
    model: ModelOption = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="A folder of pictures. May be given several times."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="The run's folder; a new one in ./runs unless given."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The adapter's file name.")
    ] = None,
    trigger: Annotated[
        str | None, typer.Option(metavar="WORD", help="The word that calls up what was learned.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", help="How long to train; follows the pictures unless given."),
    ] = None,
    gpus: GpusOption = None,
    assignments: SetOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    allow_missing: AllowMissingFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a LoRA or a fine-tune on a folder of pictures or clips."""
    from impasto.cli.training import report, run_training
    from impasto.importers.recognise import refuse_if_foreign
    from impasto.runs.folder import RunFolder, unused_folder
    from impasto.runs.starting.start import suggested_name, terminal_runs_folder
    from impasto.settings.config_file import read_config
    from impasto.settings.overrides import merge, parse_assignments

    if resume and out is None:
        raise Refused("--resume does not say which run.", "Name its folder with --out.")
    if config:
        refuse_if_foreign(config)
    options = {
        ("model", "source"): model,
        ("data", "folders"): data or None,
        ("data", "trigger"): trigger,
        ("train", "steps"): steps,
        ("save", "name"): name,
    }
    layer = merge(
        read_config(config) if config else {},
        *({table: {key: value}} for (table, key), value in options.items() if value is not None),
        gpu_settings(gpus),
        parse_assignments(assignments or []),
    )
    run = RunFolder.at(out) if out else unused_folder(terminal_runs_folder(), suggested_name(layer))
    report(run, run_training(run, layer, resume, detach, allow_missing=allow_missing), as_json)
