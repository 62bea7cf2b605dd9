"""The commands for what a run has made, and for any other adapter file."""

import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from impasto.cli.options import JsonFlag, OverwriteFlag, RunArgument, argument, option
from impasto.cli.terminal import err, out, print_json, reporting

StepOption = Annotated[str, option("--step STEP", "last, best or a step number.")]


def judge(
    folder: RunArgument,
    rounds: Annotated[
        int | None,
        option("--rounds N", "Seeds for each checkpoint: at least 6, unless given.", min=1, max=64),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a run is good, and which checkpoint is the best. A running one says so far."""
    from impasto.cli.follow import follow
    from impasto.cli.report import print_judgements, print_verdict, verdict_as_json
    from impasto.runs.history import find_run
    from impasto.runs.starting.start import start_judging
    from impasto.runs.state import read_state

    run = find_run(folder)
    if rounds or not run.is_alive():
        with reporting() as reporter:
            follow(start_judging(run, rounds, owner=os.getpid(), reporter=reporter), reporter)
    state = read_state(run)
    if as_json:
        print_json(verdict_as_json(state))
        return
    print_judgements(state)
    print_verdict(run, state)


def sample(
    sources: Annotated[
        list[Path], argument("RUN", "The run's folder or name, or a LoRA file. Or several.")
    ],
    prompts: Annotated[
        list[str] | None,
        option(
            "--prompt TEXT",
            "What to draw; the run's prompts unless given. It may end in its own --n (negative "
            "prompt), --w, --h, --d (seed), --l (CFG) and --s (steps).",
        ),
    ] = None,
    step: Annotated[
        str, option("--step STEPS", "last, best, all or step numbers, like 100,200.")
    ] = "last",
    strengths: Annotated[
        str | None, option("--strength NUMBERS", "The LoRA's strengths, like 0.5,1 or -1,1.")
    ] = None,
    blocks: Annotated[
        list[str] | None,
        option(
            "--blocks RULES",
            "Strengths by block, like double.0-5=0.5,text=0. May be given several times.",
        ),
    ] = None,
    negative: Annotated[str | None, option("--negative TEXT", "The negative prompt.")] = None,
    seeds: Annotated[str | None, option("--seed SEEDS", "One seed or several, like 1,2.")] = None,
    width: Annotated[str | None, option("--width N", "The run's unless given.")] = None,
    height: Annotated[str | None, option("--height N", "The run's unless given.")] = None,
    steps: Annotated[str | None, option("--sample-steps N", "Denoising steps.")] = None,
    guidance: Annotated[str | None, option("--cfg NUMBER", "The CFG scale.")] = None,
    base: Annotated[bool, option("--base", "Also draw with the base model alone.")] = False,
    model: Annotated[
        str | None, option("--model MODEL", "The base model of a LoRA file, if no run is named.")
    ] = None,
    destination: Annotated[
        Path | None, option("--out DIR", "Where the pictures go; else among the run's samples.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Draw prompts with checkpoints or LoRA files, at any strengths.

    With no more than --prompt and one --step, the pictures join the run's own samples, and a run
    that is training draws them after its next step.
    """
    from impasto.cli.sampling import draw_grid, draw_into_run, entries_of, is_plain
    from impasto.runs.testbench.form import BenchForm

    typed = {
        "strengths": strengths,
        "negative": negative,
        "seeds": seeds,
        "width": width,
        "height": height,
        "steps": steps,
        "guidance": guidance,
        "model": model,
    }
    given = {name: text for name, text in typed.items() if text is not None}
    entries = entries_of(sources, step, blocks or [])
    form = BenchForm.model_validate(
        {"entries": entries, "prompts": prompts or [], "shows_base": base} | given
    )
    if given or blocks or base or destination or not is_plain(form):
        pictures = draw_grid(form, destination)
    else:
        pictures = draw_into_run(form)
    files = [str(each.file) for each in pictures]
    if as_json:
        print_json({"requested": not files, "samples": files, "pictures": [*map(asdict, pictures)]})
    elif files:
        out.print("\n".join(files))
    else:
        out.print(f"The samples will appear in {form.entries[0].path / 'samples'}")


def keep(
    folder: RunArgument,
    step: StepOption = "last",
    release: Annotated[bool, option("--release", "Let save.keep delete it again.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Mark a checkpoint, so that it is never deleted to make way for newer ones."""
    from impasto.runs import checkpoints
    from impasto.runs.history import find_run
    from impasto.runs.outputs.choosing import find_checkpoint
    from impasto.runs.outputs.results import keep_earlier_results

    run = find_run(folder)
    checkpoint = find_checkpoint(run, step)
    keep_earlier_results(run)
    (checkpoints.release if release else checkpoints.keep)(run, checkpoint.step)
    kept = sorted(checkpoints.kept_steps(run))
    if as_json:
        print_json({"step": checkpoint.step, "kept": kept})
    else:
        out.print(f"Kept for good: {', '.join(f'step {each}' for each in kept) or 'none'}.")


def export(
    folder: RunArgument,
    step: StepOption = "last",
    destination: Annotated[
        Path | None, option("--out PATH", "A .safetensors file, or a folder like ComfyUI's loras.")
    ] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write any checkpoint of a run as a file for ComfyUI or diffusers."""
    from impasto.adapters.writing import exported_files
    from impasto.runs.history import find_run
    from impasto.runs.outputs.choosing import find_checkpoint
    from impasto.runs.outputs.export import export_checkpoint, export_path, export_warning

    run = find_run(folder)
    chosen, settings = find_checkpoint(run, step), run.settings()
    path = export_path(run, settings, chosen, destination)
    export_checkpoint(chosen, settings, path, overwrite)
    files = list(exported_files(path, chosen.metadata.experts).values())
    warning = export_warning(chosen, settings, path)
    if as_json:
        print_json({"adapter": files[0], "files": files, "step": chosen.step, "warning": warning})
        return
    for file in files:
        out.print(f"Step {chosen.step}: {file}")
    if warning:
        err.print(warning)


def inspect(
    file: Annotated[Path, argument("FILE", "A .safetensors file.")], as_json: JsonFlag = False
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
