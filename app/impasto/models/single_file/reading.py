"""A model given as a file: an all-in-one checkpoint, or a denoiser with its parts elsewhere."""

import contextlib
import functools
import re
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from impasto import __version__
from impasto.models import library
from impasto.models.folder import INDEX, RANDOM_WEIGHTS, ModelFolder, check_vocabulary
from impasto.models.hub import download
from impasto.models.layouts import Config, Network, layouts
from impasto.models.names import model_name
from impasto.models.random_model import write_random_model
from impasto.models.single_file import vocabularies
from impasto.models.single_file.experts import denoisers, with_expert
from impasto.models.single_file.lineage import Derivative, derivative_of, with_named_scheduler
from impasto.models.single_file.parts import (
    USE_WIDER,
    Slot,
    assign,
    describe_differences,
    found_parts,
    loose_networks,
    named_parts,
    passed_over,
    slot_for,
)
from impasto.models.single_file.recognition import Contents, blueprint_config, contents_of
from impasto.models.single_file.vocabularies import TOKENIZER
from impasto.models.specs import FamilySpec, all_specs, family_spec, family_specs
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed, rename
from impasto_system.home import cache_folder

# A file is compared with this size first, and then with the stand-ins'.
ARCHITECTURE = "full"


@dataclass(frozen=True)
class Recognised:
    spec: FamilySpec
    size: str
    contents: Contents
    denoiser: Network

    def slots(self) -> list[Slot]:
        spec, index = self.spec, blueprint_config(self.spec, self.size, "index")
        return [
            slot_for(spec, name, index[name][1], blueprint_config(spec, self.size, name))
            for name in (
                spec.components.autoencoder,
                *spec.components.text,
                *spec.components.vision,
            )
            if name and not re.search("Tokenizer|Processor", index[name][1])
        ]


@dataclass(frozen=True)
class Parts:
    networks: dict[str, Network]
    folders: dict[str, Path]
    missing: dict[str, str]


class Surroundings:
    """Searches once for each folder, however many models are in it."""

    def __init__(self) -> None:
        self._library = functools.cache(lambda: library.files_in(library.library_folders()))
        self.near = functools.cache(
            lambda folder: loose_networks([*library.files_near(folder), *self._library()])
        )


def open_checkpoint(path: Path, settings: ModelSettings | None = None) -> ModelFolder:
    """The family's bundled configs, with files for the weights. Some may still be `missing`."""
    settings = settings or ModelSettings()
    found = recognise(path, settings)
    own = denoisers(found.spec, path, found.denoiser, settings)
    return with_expert(_as_folder(found, own, settings), settings.expert)


def open_alone(path: Path) -> ModelFolder:
    """To change its weights without running it, for which one expert needs no other."""
    found = _identify(path, None)
    model = _as_folder(found, {found.spec.components.denoiser: found.denoiser}, ModelSettings())
    model.check_supported()
    return model


def derivative_in(found: Recognised, settings: ModelSettings) -> Derivative | None:
    """Asks the named file first, since a distilled expert's partner is not worth looking for."""
    alone = with_denoisers(found, {found.spec.components.denoiser: found.denoiser})
    if (derivative := derivative_of(alone, settings.is_base)) or not found.spec.components.experts:
        return derivative
    own = denoisers(found.spec, found.contents.path, found.denoiser, settings)
    return derivative_of(with_denoisers(found, own), settings.is_base)


def with_denoisers(found: Recognised, own: dict[str, Network]) -> ModelFolder:
    """Returns the model as far as its own files tell, before any other part is looked for."""
    contents = found.contents
    scheduler: Config = {}
    if found.spec.objective == "diffusion":
        scheduler["prediction_type"] = "v_prediction" if contents.predicts_v else "epsilon"
        scheduler["rescale_betas_zero_snr"] = contents.has_zero_terminal_snr
    model = replace(
        blueprint_folder(found.spec, found.size),
        checkpoint=contents.path,
        scheduler=scheduler,
        parts=own,
    )
    return with_named_scheduler(model)


def _as_folder(found: Recognised, own: dict[str, Network], settings: ModelSettings) -> ModelFolder:
    surroundings = Surroundings()
    rest = find_parts(found, settings, surroundings)
    return replace(
        with_denoisers(found, own),
        parts=own | rest.networks,
        folders=rest.folders,
        missing=rest.missing,
        passed_over=passed_over(
            [slot for slot in found.slots() if slot.component in rest.missing],
            surroundings.near(found.contents.path.parent) if rest.missing else [],
        ),
    )


def find_parts(found: Recognised, settings: ModelSettings, surroundings: Surroundings) -> Parts:
    """Those that are named, else the file's own, else those that are found on this computer."""
    spec, slots, path = found.spec, found.slots(), found.contents.path
    networks = assign(slots, found.contents.networks) | named_parts(slots, settings, spec.title)
    if lacking := [slot for slot in slots if slot.component not in networks]:
        free = [each for each in surroundings.near(path.parent) if each not in networks.values()]
        networks |= found_parts(lacking, free)
        # The publisher's own are surer than any that only look alike.
        for slot in lacking:
            networks |= assign(
                [slot], loose_networks(download.cached_folders(spec, slot.component))
            )
    missing = {slot.component: slot.title for slot in slots if slot.component not in networks}
    if spec.has_own_vocabulary and settings.tokenizer:
        raise BadSetting(
            "model.tokenizer", f"{spec.title}'s tokenizers are bundled.", "Leave it out."
        )
    if spec.has_own_vocabulary:
        return Parts(networks, {}, missing)
    if vocabulary := _vocabulary(found, networks, settings.tokenizer):
        return Parts(networks, {TOKENIZER: vocabulary}, missing)
    return Parts(networks, {}, missing | {TOKENIZER: "tokenizer"})


def recognise(path: Path, settings: ModelSettings | None = None) -> Recognised:
    found = _identify(path, settings)
    for pattern, what in found.denoiser.layout.refused_names.items():
        if re.search(pattern, model_name(path)) and not (settings and settings.variant):
            raise Refused(
                f"{path} is, by its name, {what}, which Impasto cannot train.",
                f"Use an ordinary {found.spec.title} model. If this is one, "
                f"set model.variant to {found.spec.full_name}.",
            )
    return found


def _identify(path: Path, settings: ModelSettings | None) -> Recognised:
    contents = contents_of(path)
    if not (network := contents.denoiser):
        raise _not_a_model(contents)
    family = family_spec(network.layout.name)
    if network.obstacle:
        remedy = f"Use an ordinary {family.title} model. {USE_WIDER}"
        raise Refused(f"{path} is {network.obstacle}, which Impasto cannot train.", remedy)
    variants = [spec for spec in all_specs().values() if spec.name == family.name]
    for size in (ARCHITECTURE, *family.standin):
        configs = (blueprint_config(spec, size, spec.components.denoiser) for spec in variants)
        fitting = [s for s, c in zip(variants, configs, strict=True) if not network.differences(c)]
        if fitting:
            return Recognised(_variant(contents, fitting, settings), size, contents, network)
    raise _look_alike(path, family, network)


def _vocabulary(found: Recognised, parts: dict[str, Network], named: str | None) -> Path | None:
    (encoder,) = (slot for slot in found.slots() if slot.component == "text_encoder")
    if named:
        return vocabularies.from_named(Path(named).expanduser().absolute(), encoder)
    if encoder.class_name.startswith("Qwen"):
        return vocabularies.for_qwen(encoder)
    for folder in download.cached_folders(found.spec, TOKENIZER):
        with contextlib.suppress(Refused):
            check_vocabulary(folder)
            return folder
    encoders = (parts[name] for name in found.spec.components.text if name in parts)
    return vocabularies.from_encoders(encoders, found.spec.name)


def _variant(
    contents: Contents, fitting: list[FamilySpec], settings: ModelSettings | None
) -> FamilySpec:
    path = contents.path
    if settings and settings.variant:
        if named := [spec for spec in fitting if spec.full_name == settings.variant]:
            return named[0]
        raise BadSetting(
            "model.variant",
            f"{path} is a model of {fitting[0].title}, and not {settings.variant}.",
            f"Set model.variant to {' or '.join(s.full_name for s in fitting)}, or leave it out.",
        )
    if settings and settings.low_noise:
        fitting = [spec for spec in fitting if spec.components.experts]
        if not fitting:
            raise BadSetting("model.low_noise", f"{path} is a whole model.", "Leave it out.")
    if recorded := [spec for spec in fitting if spec.full_name == contents.variant]:
        return recorded[0]
    patterns = layouts()[fitting[0].name].variant_names
    for variant, pattern in patterns.items():
        for spec in fitting:
            if spec.variant == variant and re.search(pattern, model_name(path)):
                return spec
    if settings and settings.expert:
        return next((spec for spec in fitting if spec.components.experts), fitting[0])
    return fitting[0]


def _not_a_model(contents: Contents) -> Refused:
    if contents.is_adapter:
        cause = f"{contents.path} is a LoRA, not a model."
        return Refused(cause, "Name the model that it was made for.")
    if contents.networks:
        return Refused(
            f"{contents.path} is {contents.title}, which is only a part of a model.",
            "Name the checkpoint, or the file in ComfyUI's diffusion_models folder.",
        )
    families = ", ".join(name for name in family_specs() if name in layouts())
    return Refused(
        f"{contents.path} is not an ordinary model of any family that Impasto trains.",
        f"Those are {families}. Use the file that ComfyUI loads, or a whole diffusers folder.",
    )


def _look_alike(path: Path, family: FamilySpec, network: Network) -> Refused:
    config = blueprint_config(family, ARCHITECTURE, family.components.denoiser)
    marks = (mark.what for mark in family.unsupported if network.sizes.get(mark.key) == mark.value)
    what = next(marks, f"a relative of {family.title} ({describe_differences(network, config)})")
    cause = f"{path} is {what}, which Impasto cannot train."
    return Refused(cause, f"Use an ordinary {family.title} model.")


def blueprint_folder(spec: FamilySpec, size: str = ARCHITECTURE) -> ModelFolder:
    name = f"{spec.full_name.replace('/', '-')}-{size}-{__version__}"
    folder = cache_folder() / "blueprints" / name
    if not (folder / INDEX).exists():
        try:
            _write_blueprint(spec, size, folder)
        except OSError as error:
            # Another process may have been quicker.
            if not (folder / INDEX).exists():
                raise WriteFailed(folder, error) from error
    model = ModelFolder.open(folder)
    return replace(model, index={k: v for k, v in model.index.items() if k != RANDOM_WEIGHTS})


def _write_blueprint(spec: FamilySpec, size: str, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as aside:
        made = write_random_model(spec, size, Path(aside) / "model")
        if not spec.has_own_vocabulary:
            shutil.rmtree(made.path / TOKENIZER)
        # Programs that clean caches delete the files, and leave the folders.
        if folder.exists() and not (folder / INDEX).exists():
            shutil.rmtree(folder, ignore_errors=True)
        rename(made.path, folder)
