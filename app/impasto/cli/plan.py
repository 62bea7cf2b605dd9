"""`impasto plan`"""

import dataclasses
from typing import Annotated

import typer

from impasto.cli.options import ConfigArgument, GpusOption, ModelOption, SetOption, gpu_settings
from impasto.cli.terminal import JsonFlag, out, print_json


def command(
    config: ConfigArgument = None,
    model: ModelOption = None,
    assignments: SetOption = None,
    vram: Annotated[
        float | None, typer.Option(min=1, metavar="GIB", help="Plan for a card of this many GiB.")
    ] = None,
    ram: Annotated[
        float | None, typer.Option(min=1, metavar="GIB", help="Plan for this much free RAM.")
    ] = None,
    as_json: JsonFlag = False,
    gpus: GpusOption = None,
) -> None:
    """Say whether a run fits, and how. Needs no weights, no pictures and no card."""
    from impasto.importers.recognise import refuse_if_foreign
    from impasto.planning.forecast import forecast, workload_without_data
    from impasto.planning.resolve import check_new_model, resolve_recipe
    from impasto.runs.phrases import describe_plan
    from impasto.settings.config_file import read_config
    from impasto.settings.overrides import merge, parse_assignments

    if config:
        refuse_if_foreign(config)
    layer = merge(
        read_config(config) if config else {},
        {"model": {"source": model}} if model else {},
        gpu_settings(gpus),
        parse_assignments(assignments or []),
    )
    check_new_model(layer)
    spec, settings = resolve_recipe(layer)
    expected = forecast(workload_without_data(spec, settings), settings, vram, ram)
    plan, problem = dataclasses.asdict(expected.plan), expected.problem
    if as_json:
        print_json(
            {
                "fits": problem is None,
                "vram_gib": round(expected.vram_gib, 1),
                "ram_gib": round(expected.ram_gib, 1),
                "plan": plan,
                "advice": problem and str(problem),
                "notices": expected.notices,
                "resolution": settings.data.resolution,
                "frames": settings.data.frames or 1,
                "batch_size": settings.train.batch_size,
                "rank": settings.adapter.rank,
            }
        )
        return
    method, frames = settings.train.method, settings.data.frames
    size = "" if method in ("full", "embedding") else f" of rank {settings.adapter.rank}"
    out.print(
        f"{spec.title}, {method}{size}: {settings.data.resolution} px, "
        f"{f'{frames} frames, ' if frames else ''}batch {settings.train.batch_size}."
    )
    if problem:
        out.print(f"It does not fit. {problem}")
    elif not expected.has_card:
        out.print(
            f"There is no card here. On the CPU it takes about {expected.ram_gib:.0f} GiB of RAM. "
            "--vram plans for a card."
        )
    else:
        out.print(
            f"It fits, in about {expected.vram_gib:.1f} GiB of the card and "
            f"{expected.ram_gib:.0f} GiB of RAM: {describe_plan(plan)}."
        )
    for notice in expected.notices:
        out.print(notice)
