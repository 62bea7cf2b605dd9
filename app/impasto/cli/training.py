"""The commands that plan, start, watch and end runs."""

import functools
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from impasto.cli.options import (
    DataOption,
    JsonFlag,
    ModelOption,
    RunArgument,
    SetOption,
    TriggerOption,
    argument,
    listing_group,
    option,
)
from impasto.cli.terminal import out, print_json, reporting
from impasto_system.actions import action
from impasto_system.errors import Refused

ConfigArgument = Annotated[Path | None, argument("CONFIG", "A TOML file of settings.")]
GpusOption = Annotated[
    str | None, option("--gpus N", "The GPU's number in `impasto doctor`, or several: 0,1.")
]
AllowMissingFlag = Annotated[
    bool, option("--allow-missing", "Go on though many of the run's pictures are gone.")
]
ProjectOption = Annotated[
    Path | None, option("--project DIR", "Start from this project's pictures and settings.")
]
QualityOption = Annotated[
    str | None, option("--quality LEVEL", "draft, standard or finest: speed against quality.")
]
MinutesOption = Annotated[
    str | None, option("--minutes N", "Be ready in this time. The steps follow from the speed.")
]
DetachFlag = Annotated[bool, option("--detach", "Queue the run and return; it goes on by itself.")]


def demo(
    folder: Annotated[
        Path | None, option("--out RUN", "The run's folder; ./runs/demo unless given.")
    ] = None,
    assignments: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Teach a small real model to paint sunsets. Takes a few minutes on any machine."""
    from impasto.cli.follow import run_training
    from impasto.cli.report import print_run, run_as_json
    from impasto.runs.demo import demo_settings, write_before_and_after
    from impasto.runs.starting.start import terminal_run
    from impasto.settings.overrides import merge, parse_assignments

    run = terminal_run(folder, "demo")
    with reporting() as reporter:
        overrides = merge(demo_settings(reporter), parse_assignments(assignments or []))
    state = run_training(run, overrides, cpu_will_do=True)
    picture = write_before_and_after(run, state)
    if as_json:
        print_json(run_as_json(run, state) | {"before_after": picture})
        return
    losses = [loss for loss in state.validations.values() if loss is not None]
    if len(losses) > 1:
        out.print(f"The loss on held-out pictures went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    print_run(run, state, as_json=False)
    if picture:
        out.print(f"Before and after: {picture}")


def train(
    config: ConfigArgument = None,
    project: ProjectOption = None,
    model: ModelOption = None,
    data: DataOption = None,
    folder: Annotated[
        Path | None,
        option("--out RUN", "The run's folder; else a new one in ./runs or the project."),
    ] = None,
    name: Annotated[str | None, option("--name NAME", "The adapter's file name.")] = None,
    trigger: TriggerOption = None,
    steps: Annotated[
        int | None, option("--steps N", "How long to train; follows the pictures unless given.")
    ] = None,
    quality: QualityOption = None,
    minutes: MinutesOption = None,
    gpus: GpusOption = None,
    assignments: SetOption = None,
    swept: Annotated[
        list[str] | None,
        option("--sweep KEY=A,B", "Queue a run for each value, or with several, each combination."),
    ] = None,
    resume: Annotated[bool, option("--resume", "Continue the run in --out.")] = False,
    allow_missing: AllowMissingFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a LoRA or a fine-tune on a folder of pictures or clips."""
    from impasto.cli.follow import run_training
    from impasto.cli.report import print_run
    from impasto.projects.project import find_project
    from impasto.runs.folder import unused_folder
    from impasto.runs.starting.start import suggested_name, terminal_run

    if resume and folder is None:
        raise Refused("--resume does not say which run.", "Name its folder with --out.")
    if resume and swept:
        raise Refused("--sweep starts new runs.", "Leave out --resume.")
    options = {
        "model.source": model,
        "data.folders": data or None,
        "data.trigger": trigger,
        "train.steps": steps,
        "train.quality": quality,
        "train.minutes": minutes,
        "save.name": name,
    }
    overrides = _overrides(config, options, gpus, assignments, project)
    if project and not folder:
        found = find_project(project)
        run = unused_folder(found.runs_folder, suggested_name(overrides, found.name))
    else:
        run = terminal_run(folder, suggested_name(overrides))
    if swept:
        _sweep(run.path, overrides, swept, as_json)
        return
    state = run_training(run, overrides, resume=resume, detach=detach, allow_missing=allow_missing)
    print_run(run, state, as_json)


def plan(
    config: ConfigArgument = None,
    project: ProjectOption = None,
    model: ModelOption = None,
    data: DataOption = None,
    quality: QualityOption = None,
    minutes: MinutesOption = None,
    assignments: SetOption = None,
    vram: Annotated[float | None, option("--vram GIB", "Plan for this much VRAM.", min=1)] = None,
    ram: Annotated[float | None, option("--ram GIB", "Plan for this much free RAM.", min=1)] = None,
    gpus: GpusOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a run fits, how, and how long it takes. Needs no weights, pictures or GPU."""
    from impasto.planning.resolve import TYPICAL_PICTURES, check_new_model, resolve_sketch
    from impasto.runs.phrases import describe_plan
    from impasto.runs.starting.outlook import outlook

    options = {
        "model.source": model,
        "data.folders": data or None,
        "train.quality": quality,
        "train.minutes": minutes,
    }
    overrides = _overrides(config, options, gpus, assignments, project)
    check_new_model(overrides)
    with reporting() as reporter:
        job, has_pictures = resolve_sketch(overrides, vram, ram, reporter)
    ahead, spec, chosen = outlook(job, vram, ram), job.model.spec, job.settings
    expected, sizes, train, rank = ahead.memory, chosen.data, chosen.train, chosen.adapter.rank
    if as_json:
        print_json(
            {
                "fits": expected.problem is None,
                "vram_gib": round(expected.vram_gib, 1),
                "ram_gib": round(expected.ram_gib, 1),
                "plan": asdict(expected.plan),
                "advice": expected.problem and str(expected.problem),
                "notices": expected.notices,
                "resolution": sizes.resolution,
                "frames": sizes.frames or 1,
                "batch_size": train.batch_size,
                "rank": rank,
                "quality": train.quality,
                "steps": train.steps,
                "small_resolution": sizes.small_resolution or None,
                "seconds": round(ahead.seconds),
                "time_basis": ahead.basis,
                "pictures_read": has_pictures,
            }
        )
        return
    method = train.method
    kind = method if method in ("full", "embedding") else f"{method} of rank {rank}"
    size = f"{sizes.resolution} px" + (f", {sizes.frames} frames" if sizes.frames else "")
    out.print(f"{spec.title}, {kind}: {size}, batch {train.batch_size}.")
    in_ram = f"{expected.ram_gib:.0f} GiB of RAM"
    if expected.problem:
        out.print(f"It does not fit. {expected.problem}")
    elif expected.has_card:
        how = describe_plan(asdict(expected.plan))
        out.print(f"It fits, in about {expected.vram_gib:.1f} GiB of VRAM and {in_ram}: {how}.")
    else:
        out.print(
            f"There is no GPU here. On the CPU it takes about {in_ram}. --vram plans for one."
        )
    for notice in expected.notices:
        out.print(notice)
    if expected.problem:
        return
    if not has_pictures:
        why = "Yours cannot be read" if sizes.folders else "--data names yours"
        out.print(f"The rest is for {TYPICAL_PICTURES} pictures at full size. {why}.")
    for sentence in ahead.sentences():
        out.print(sentence)


def pause(folder: RunArgument, as_json: JsonFlag = False) -> None:
    """Save a run and free its GPU. `resume` goes on from the same step."""
    from impasto.cli.follow import end_run

    end_run(folder, "pause", as_json)


def resume(
    folder: RunArgument,
    assignments: SetOption = None,
    gpus: GpusOption = None,
    allow_missing: AllowMissingFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Continue a run. Raise train.steps to train it longer."""
    from impasto.cli.follow import run_training
    from impasto.cli.report import print_run
    from impasto.runs.history import find_run

    run, changes = find_run(folder), _overrides(None, {}, gpus, assignments)
    state = run_training(run, changes, resume=True, detach=detach, allow_missing=allow_missing)
    print_run(run, state, as_json)


def stop(
    folder: RunArgument,
    discard: Annotated[
        bool, option("--discard", "Give up the steps of a run that waits for room to save.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """End a run early, and write what it has learned so far."""
    from impasto.cli.follow import end_run

    end_run(folder, "discard" if discard else "stop", as_json)


def status(
    folder: Annotated[
        Path | None, argument("RUN", "A run's folder or name; all unless given.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show how far a run is, or list all runs."""
    from impasto.cli.report import print_run, run_as_json
    from impasto.runs.history import find_run, known_runs
    from impasto.runs.processes.sleepers import record_places
    from impasto.runs.state import read_state

    record_places()
    if folder:
        run = find_run(folder)
        print_run(run, read_state(run), as_json)
        return
    states = {run: read_state(run) for run in known_runs()}
    if as_json:
        print_json({"runs": [run_as_json(run, state) for run, state in states.items()]})
        return
    if not states:
        out.print("There are no runs yet. `impasto demo` makes one.")
    for run, state in states.items():
        steps = f"{state.step}/{state.total}" if state.total else ""
        out.print(f"{state.status:9} {steps:>13}  {run.path}")


def list_queue(as_json: JsonFlag = False) -> None:
    """Show the running and the waiting runs, and when they will be done."""
    from impasto.cli.queue_report import print_queue

    print_queue(as_json)


queue = listing_group("Line runs up: each GPU takes them one after another.", list_queue)


@queue.command("add", help="Queue a run and return. Takes the arguments of `train`.")
@functools.wraps(train)
def add(**arguments: Any) -> None:
    arguments["detach"] = True
    train(**arguments)


@queue.command()
def remove(folder: RunArgument, as_json: JsonFlag = False) -> None:
    """Take a waiting run out of the queue. Its folder stays, and `resume` queues it again."""
    from impasto.runs.history import find_run
    from impasto.runs.processes.queue import places

    run = find_run(folder)
    if any(place.run == run and not place.is_waiting for place in places()):
        raise Refused(f"{run.path} has already begun.", "", action("pause it", "pause", run.path))
    pause(folder, as_json)


@queue.command()
def move(
    folder: RunArgument,
    position: Annotated[int, argument("POSITION", "1 makes it the next to run.", min=1)],
    as_json: JsonFlag = False,
) -> None:
    """Change a waiting run's place."""
    from impasto.runs.history import find_run
    from impasto.runs.processes.queue import move, places

    # While all are on hold, no running run comes before the first.
    is_running = any(not place.is_waiting for place in places())
    move(find_run(folder), position if is_running else position - 1)
    list_queue(as_json)


@queue.command()
def edit(folder: RunArgument, assignments: SetOption = None, as_json: JsonFlag = False) -> None:
    """Show what was chosen for a waiting run, or change it with --set. It keeps its place."""
    from impasto.runs.history import find_run
    from impasto.runs.starting.waiting import chosen_values, edit_waiting
    from impasto.settings.overrides import parse_assignments

    run = find_run(folder)
    if assignments:
        with reporting() as reporter:
            edit_waiting(run, parse_assignments(assignments), reporter)
    chosen = chosen_values(run)
    if as_json:
        print_json({"run": run.path, "chosen": chosen})
        return
    for key, text in chosen.items():
        out.print(f"{key} = {'; '.join(text.splitlines())}")
    out.print(f"All of its settings are in {run.config}.")


@queue.command("resume")
def resume_all(as_json: JsonFlag = False) -> None:
    """Go on with the runs that are on hold since a restart, in their order."""
    from impasto.cli.follow import resume_queue

    resume_queue()
    list_queue(as_json)


def relink(
    folder: RunArgument,
    old: Annotated[str, argument("OLD", "The folder or file as it was.")],
    new: Annotated[Path, argument("NEW", "Where it is now.")],
    as_json: JsonFlag = False,
) -> None:
    """Tell a run where its pictures or its model have moved. Every option stays."""
    from impasto.runs.starting.relinking import find_moved_run, relink

    run = find_moved_run(folder, old, new)
    moves = relink(run, old, new).items()
    if as_json:
        print_json({"run": run.path, "changed": [{"old": was, "new": now} for was, now in moves]})
        return
    for was, now in moves:
        out.print(f"{was} is now {now}")
    out.print(str(action("go on with the run", "resume", run.path)))


def settings(
    search: Annotated[str, argument("WORD", "Show only those that mention this.")] = "",
) -> None:
    """List what --set and a config file can change."""
    from impasto.settings.fields import search_fields, search_folder_options

    found, options = search_fields(search), search_folder_options(search) if search else []
    if not (found or options):
        raise Refused(f"No setting mentions {search!r}.", "Leave it out to see them all.")
    for field in (*found, *options):
        if options and field is options[0]:
            out.print("Options of a folder, under [[data.folders]] in a config file:")
        default = f" = {field.default}" if field.default else ""
        choices = f"  ({', '.join(field.choices)})" if field.choices else ""
        out.print(f"{field.key}{default}{choices}")
        out.print(textwrap.indent(textwrap.fill(f"{field.label}. {field.explanation}", 76), "    "))


def _sweep(folder: Path, overrides: dict[str, Any], swept: list[str], as_json: bool) -> None:
    from impasto.cli.follow import run_sweep
    from impasto.cli.queue_report import print_batch
    from impasto.runs.starting.sweep import Sweep, parse_sweep

    print_batch(folder, run_sweep(Sweep(folder, overrides, parse_sweep(swept))), as_json)


def _overrides(
    config: Path | None,
    options: dict[str, Any],
    gpus: str | None,
    assignments: list[str] | None,
    project: Path | None = None,
) -> dict[str, Any]:
    """Merge the project's settings, the config, `options` (by dotted key) and --set, in turn."""
    from impasto.importers.recognise import refuse_if_foreign
    from impasto.projects.project import find_project
    from impasto.settings.config_file import read_config
    from impasto.settings.overrides import from_keys, merge, parse_assignments, split_entries

    if config:
        refuse_if_foreign(config)
    if gpus is not None:
        numbers = split_entries("device.gpus", gpus)
        options |= (
            {"device.gpus": numbers} if len(numbers) > 1 else {"device.gpu": gpus.strip(", ")}
        )
    from_file = read_config(config) if config else {}
    of_project = {}
    if project:
        of_project = (found := find_project(project)).read().train.overrides()
        found.remember()
    return merge(of_project, from_file, from_keys(options), parse_assignments(assignments or []))
