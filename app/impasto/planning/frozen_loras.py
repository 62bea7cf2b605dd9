"""The LoRAs that a run applies but does not train: finds, checks and measures their files."""

import functools
import hashlib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from impasto.adapters.matching import require_fit
from impasto.adapters.reading import read_adapter
from impasto.models.distilled import distilled_spec, training_adapter_for
from impasto.models.folder import ModelFolder
from impasto.models.names import words
from impasto.models.specs import FamilySpec, all_specs, blueprint_config, training_adapters
from impasto.models.tensors import read_header
from impasto.planning.adapter_start import start_file
from impasto.settings.overrides import BadSetting, Overrides
from impasto.settings.schema import NO_ADAPTER, Settings
from impasto.settings.values import is_hub_file
from impasto_system.errors import Refused
from impasto_system.progress import Reporter

TRAINING_ADAPTER, LORAS, SPEED_LORA = "model.training_adapter", "model.loras", "sample.speed_lora"
# Z-Image Turbo's adapter has about as many weights as a LoRA of this rank on the usual layers.
_RANK_BEFORE_DOWNLOAD = 80
_USUAL_SPEED_STEPS = 8


@dataclass(frozen=True)
class FrozenLora:
    # The setting that names it.
    key: str
    # A path or, for a training adapter, OWNER/REPOSITORY/FILE on Hugging Face.
    source: str
    strength: float = 1

    @property
    def in_steps(self) -> bool:
        """Whether training steps and validation apply it."""
        return self.key != SPEED_LORA

    @property
    def in_samples(self) -> bool:
        return self.key != TRAINING_ADAPTER

    @property
    def is_on_hub(self) -> bool:
        return self.key == TRAINING_ADAPTER and is_hub_file(self.source)

    def digests(self, spec: FamilySpec) -> list[str]:
        return [_digest(file, _stamp(file)) for file in self.files(spec)]

    def files(self, spec: FamilySpec, reporter: Reporter | None = None) -> list[Path]:
        """List each expert's file. Only with a `reporter` is it downloaded, if it is not here."""
        path = _hub_file(self.source, reporter) if self.is_on_hub else Path(self.source)
        experts = spec.components.experts or [""]
        return [start_file(path, spec, expert) for expert in experts] if path else []


def frozen_loras(settings: Settings) -> list[FrozenLora]:
    """List a resolved run's: first those of steps alone, and last those of samples alone."""
    model, speed = settings.model, settings.sample.speed_lora
    strengths = model.lora_strengths or [1.0] * len(model.loras)
    loras = [FrozenLora(TRAINING_ADAPTER, model.held_adapter)] if model.held_adapter else []
    loras += [FrozenLora(LORAS, str(p), s) for p, s in zip(model.loras, strengths, strict=True)]
    return [*loras, FrozenLora(SPEED_LORA, str(speed))] if speed else loras


def few_step_samples(given: Settings, model: ModelFolder) -> Overrides:
    """Return the steps and CFG that a distilled model or a speed LoRA is made for."""
    if speed := given.sample.speed_lora:
        named = re.search(r"\b([1-9]\d?) steps?\b", words(speed.name))
        sample: Overrides = {"steps": int(named[1]) if named else _USUAL_SPEED_STEPS}
        # Guidance that is an input of the model is no CFG, and stays.
        takes_guidance = model.config(model.spec.components.denoiser).get("guidance_embeds")
        has_cfg = model.spec.components.text and not takes_guidance
        if has_cfg or distilled_spec(model, given.model):
            sample["guidance"] = 1.0
        return {"sample": sample}
    distilled = distilled_spec(model, given.model)
    return {"sample": distilled.sample} if distilled else {}


def chosen_loras(given: Settings, model: ModelFolder) -> Overrides:
    """Choose the training adapter, and return all sources in a form that no folder changes."""

    def absolute(path: str | Path) -> str:
        return str(Path(path).expanduser().absolute())

    adapter, speed = training_adapter_for(model, given.model), given.sample.speed_lora
    if not adapter and (usual := _base_adapter(given, model)):
        # A refusal is stored, or the run would get the adapter when it is next resolved.
        adapter = given.model.training_adapter or usual
    if adapter in training_adapters():
        if adapter != (distilled_spec(model, given.model) or model.spec).training_adapter:
            cause = f"{TRAINING_ADAPTER} is {adapter}, which is for another model."
            raise BadSetting(TRAINING_ADAPTER, cause, "Remove it, and Impasto chooses.")
    elif adapter and adapter != NO_ADAPTER:
        # A mistyped models/loras/name.safetensors is not to be asked of the hub.
        is_on_hub = is_hub_file(adapter) and not Path(adapter.partition("/")[0]).exists()
        adapter = adapter if is_on_hub else absolute(adapter)
    return {
        "model": {"training_adapter": adapter, "loras": list(map(absolute, given.model.loras))},
        "sample": {"speed_lora": speed and absolute(speed)},
    }


def check_frozen_loras(settings: Settings, spec: FamilySpec) -> None:
    """Refuse what cannot be held frozen in this run. It downloads nothing."""
    loras, strengths = settings.model.loras, settings.model.lora_strengths
    if strengths and len(strengths) != len(loras):
        cause = f"model.lora_strengths has {len(strengths)}, and model.loras has {len(loras)}."
        raise BadSetting("model.lora_strengths", cause, "Give one for each LoRA, or none.")
    method = settings.train.method
    for lora in frozen_loras(settings):
        # A DoRA's norms would have to be those of the merged weights, which samples do not have.
        if method == "full" or (method == "dora" and lora.in_steps):
            cause = f"train.method = {method} cannot be used with {lora.key}, {lora.source}."
            is_needed = lora.key == TRAINING_ADAPTER and lora.source != spec.training_adapter
            other = f"train on {spec.base_model.name}" if is_needed else f"remove {lora.key}"
            raise BadSetting("train.method", cause, f"Use lora, loha or lokr, or {other}.")
        if not lora.is_on_hub:
            check_files(lora, spec)


def check_files(lora: FrozenLora, spec: FamilySpec, reporter: Reporter | None = None) -> None:
    """Refuse files that are no plain LoRAs of this family. A `reporter` allows a download."""
    files = lora.files(spec, reporter)
    try:
        for file in files:
            _check_file(file, spec.full_name, _stamp(file))
    except Refused as error:
        raise BadSetting(lora.key, error.cause, error.advice, *error.actions) from error


def frozen_weights(settings: Settings, spec: FamilySpec) -> float:
    """Count, in millions, the weights that the frozen LoRAs keep in VRAM."""
    guess = _RANK_BEFORE_DOWNLOAD * spec.footprint.adapter_weights_per_rank
    return sum(
        max(map(_millions, filter(Path.is_file, lora.files(spec))), default=guess)
        for lora in frozen_loras(settings)
    )


def frozen_digests(settings: Settings, spec: FamilySpec) -> dict[str, str]:
    """Return a digest, by setting, of the files that steps apply. Absent ones are left out."""
    files: dict[str, list[Path]] = {}
    for lora in frozen_loras(settings):
        if lora.in_steps:
            files.setdefault(lora.key, []).extend(lora.files(spec))
    return {
        key: " ".join(_digest(file, _stamp(file)) for file in own)
        for key, own in files.items()
        if own and all(map(Path.is_file, own))
    }


def _base_adapter(given: Settings, model: ModelFolder) -> str | None:
    """Return the base model's own training adapter, if it has one that this run can hold."""
    spec, denoiser = model.spec, model.spec.components.denoiser
    if not spec.training_adapter or given.train.method in ("full", "dora"):
        return None
    # It corrects the published weights, so it is of no use to a random or a pruned model.
    depths = model.config(denoiser), blueprint_config(spec, "full", denoiser)
    is_whole = len({config.get("num_layers") for config in depths}) == 1
    return spec.training_adapter if is_whole and not model.has_random_weights else None


def _hub_file(source: str, reporter: Reporter | None) -> Path | None:
    # The hub's client is slow to import, and most runs have no use for it.
    from impasto.models.hub.pinned import cached_snapshot, fetch_pinned

    hub_id, _, name = source.rpartition("/")

    def choose(names: Collection[str]) -> list[str]:
        if name not in names:
            raise BadSetting(TRAINING_ADAPTER, f"{hub_id} has no file {name}.", "Check its name.")
        return [name]

    folder = fetch_pinned(hub_id, choose, reporter) if reporter else cached_snapshot(hub_id, choose)
    return folder / name if folder else None


def _stamp(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_size, file.stat().st_mtime_ns) if file.is_file() else None


# The window resolves the settings anew after every edit.
@functools.lru_cache(16)
def _check_file(path: Path, family: str, _stamp: object) -> None:
    file = read_adapter(path)
    require_fit(file, all_specs()[family])
    if file.method != "lora":
        raise Refused(
            f"{path} is a {file.method}, and only a plain LoRA can be held frozen.",
            "Merge it into the model, and use the merged model.",
        )


@functools.lru_cache(16)
def _digest(file: Path, _stamp: object) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _millions(file: Path) -> float:
    return sum(math.prod(each["shape"]) for each in read_header(file).tensors.values()) / 1e6
