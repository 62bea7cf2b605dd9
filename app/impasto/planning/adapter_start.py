"""Derives the settings implied by continuing from an adapter file (`adapter.start`)."""

import json
import re
from dataclasses import replace
from pathlib import Path

from impasto.adapters.matching import diffusers_layers, require_fit
from impasto.adapters.reading import AdapterFile, read_adapter
from impasto.adapters.shapes import rank_of_whole
from impasto.adapters.targets import extra_weights, is_convolution, is_wanted
from impasto.adapters.writing import exported_files
from impasto.models.names import NOISE_LEVEL, in_case_of
from impasto.models.specs import FamilySpec
from impasto.models.tensors import Arrays
from impasto.settings.adapter import AdapterSettings
from impasto.settings.overrides import BadSetting, Overrides, build_settings
from impasto.settings.schema import Settings
from impasto_system.errors import Refused

_AFTER_AN_EXPERT = re.compile(r"(?i).?(noise|lora|(v|e|ep|epoch|step|r|rank|fp|bf)?[-_]?\d)|$")


def start_settings(given: Settings, spec: FamilySpec) -> Overrides:
    """Return the file's method, layers, ranks and alphas. A user's alpha wins, by rescaling."""
    if given.adapter.start is None:
        return {}
    path = given.adapter.start.expanduser().absolute()
    try:
        file = _largest_file(path, spec)
        build_settings({"adapter": {"rank": file.rank}})
        file, further = _further_layers(file, given.adapter, spec)
    except Refused as error:
        raise BadSetting("adapter.start", error.cause, error.advice, *error.actions) from error
    rank, factor = given.adapter.rank or file.rank, given.adapter.factor or file.factor
    method = given.train.method if "method" in given.train.model_fields_set else file.method
    # A full-matrix LoKr stays so at any higher rank. Shapes check `adapter.factor` later.
    is_whole = all("whole" in factors for factors in file.layers.values())
    conv_rank = further.get("conv_rank", 0)
    for key, ours, theirs in (
        ("train.method", "lora" if method == "slider" else method, file.method),
        ("adapter.conv_rank", min(given.adapter.conv_rank or conv_rank, conv_rank), conv_rank),
        ("adapter.rank", min(rank, file.rank) if is_whole else rank, file.rank),
    ):
        if ours != theirs:
            cause = f"{key} is {ours}, but {file.path.name} has {theirs}."
            raise BadSetting(key, cause, f"Remove {key}, and it is taken from the file.")
    adapter = {"start": str(path), "rank": rank, "alpha": given.adapter.alpha or file.alpha}
    further |= given.adapter.model_dump(include={"conv_rank", "conv_alpha"}, exclude_none=True)
    return {
        "train": {"method": method},
        "adapter": adapter | further | ({"factor": factor} if factor else {}),
    }


def _further_layers(
    file: AdapterFile, given: AdapterSettings, spec: FamilySpec
) -> tuple[AdapterFile, Overrides]:
    """Return the file with its usual layers' rank, and the settings that train its other layers."""
    layers = diffusers_layers(file, spec)
    wanted = [layer for layer in layers if is_wanted(layer, given)]
    kinds = [
        kind
        for kind in extra_weights(spec)
        if any(re.fullmatch("|".join(spec.foreign.kinds[kind]), layer) for layer in wanted)
    ]
    further: Overrides = {}
    if kinds:
        further["extra_layers"] = list(dict.fromkeys([*given.extra_layers, *kinds]))
    convolutions = [layers[layer] for layer in wanted if is_convolution(layer)]
    conv_alpha = _conv_alpha(file)
    if not convolutions or not ("convolution" in kinds or conv_alpha):
        return file, further
    further |= {"conv_rank": _rank(convolutions), "conv_alpha": conv_alpha}
    others = [each for name, each in layers.items() if "down" in each and not is_convolution(name)]
    if others and (rank := _rank(others)) < file.rank:
        # The file's rank is its convolutions' here, and so is its alpha unless we wrote it.
        alpha = file.alpha if "impasto_alpha" in file.metadata else file.alpha * rank / file.rank
        file = replace(file, rank=rank, alpha=alpha)
    return file, further


def _rank(layers: list[Arrays]) -> int:
    """Return the lowest rank that holds these layers."""
    factored = [len(factors["down"]) for factors in layers if "down" in factors]
    return max(factored or [rank_of_whole(factors["whole"].shape) for factors in layers])


def _conv_alpha(file: AdapterFile) -> float | None:
    """Return the convolutions' alpha in training, if the file's metadata has a usable one."""
    try:
        alpha = json.loads(file.metadata["ss_network_args"])["conv_alpha"]
        return AdapterSettings(conv_alpha=alpha).conv_alpha
    except (KeyError, TypeError, ValueError, RecursionError):
        return None


def start_file(path: Path, spec: FamilySpec, expert: str) -> Path:
    """Return an expert's file from a high/low pair. A file outside a pair starts both experts."""
    if not expert:
        return path
    whole = f"{path.parent.name}/{path.stem}"
    for mark in reversed(list(NOISE_LEVEL.finditer(whole))):
        before, after = whole[: mark.start()], whole[mark.end() :]
        pair = {}
        for level in ("high", "low"):
            name = before + in_case_of(mark[0], level) + after + path.suffix
            pair[f"{level}_noise"] = path.parent.parent / name
        # Without a twin, `high_heels` names no expert, but `cat_high` and `cat_HIGH_e50` do.
        is_sure = "/" not in after and _AFTER_AN_EXPERT.match(after)
        if is_sure or all(file.exists() for file in pair.values()):
            return pair[expert]
    return path if path.exists() else exported_files(path, [expert])[expert]


def _largest_file(path: Path, spec: FamilySpec) -> AdapterFile:
    """Read and check each expert's file, and return the one with the highest rank."""
    paths = {start_file(path, spec, expert) for expert in spec.components.experts or [""]}
    if path.exists() and (lacking := [each for each in paths if not each.exists()]):
        raise Refused(
            f"{path.name} is for one expert, and the other's file, {lacking[0]}, is missing.",
            "Put it there, or train the one expert alone with model.expert. "
            "If the name misleads, rename the file.",
        )
    files = list(map(read_adapter, sorted(paths)))
    for file in files:
        require_fit(file, spec)
    if len({(file.method, file.factor) for file in files}) > 1:
        raise Refused("The experts' files are adapters of different kinds.", "Use one run's.")
    return max(files, key=lambda file: file.rank)
