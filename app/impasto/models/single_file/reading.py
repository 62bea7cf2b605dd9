"""Opens a model that is given as a file: an all-in-one checkpoint, or a denoiser alone.

Each step takes a `ModelFolder` of the family's bundled configs, and adds to it what it finds.
"""

import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from impasto import __version__
from impasto.models.folder import INDEX, RANDOM_WEIGHTS, ModelFolder
from impasto.models.layouts import Network, layouts
from impasto.models.names import model_name
from impasto.models.quantized.packed import USE_ANOTHER
from impasto.models.random_model import write_random_model
from impasto.models.single_file.experts import with_expert, with_expert_files
from impasto.models.single_file.lineage import Derivative, derivative_of, with_named_scheduler
from impasto.models.single_file.parts import PartSearch, describe_differences, with_parts
from impasto.models.single_file.recognition import Contents, contents_of
from impasto.models.single_file.vocabularies import with_vocabulary
from impasto.models.specs import FamilySpec, blueprint_config, family_specs, variants_of
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed, rename
from impasto_system.home import cache_folder


def open_checkpoint(path: Path, settings: ModelSettings) -> ModelFolder:
    """Open a model file with all of its parts that can be found. Others are `missing`."""
    model = with_expert_files(recognise(path, settings), settings)
    return with_expert(with_other_parts(model, settings, PartSearch()), settings.expert)


def open_alone(path: Path) -> ModelFolder:
    """Open a file to change its weights, for which one expert needs no other."""
    model = with_other_parts(recognise(path, ModelSettings()), ModelSettings(), PartSearch())
    model.check_supported()
    return model


def recognise(path: Path, settings: ModelSettings) -> ModelFolder:
    """Identify the model from this one file, without looking for its other parts."""
    contents = contents_of(path)
    if not (network := contents.denoiser):
        raise _not_a_model(contents)
    size, variants = _fitting_variants(path, network)
    spec = _choose_variant(contents, variants, settings)
    model = replace(
        blueprint_folder(spec, size),
        checkpoint=contents.path,
        parts={spec.components.denoiser: network},
    )
    return with_named_scheduler(
        model.with_prediction(contents.predicts_v, contents.has_zero_terminal_snr)
    )


def with_other_parts(
    model: ModelFolder, settings: ModelSettings, search: PartSearch
) -> ModelFolder:
    """Add the encoders, the VAE and the tokenizer."""
    return with_vocabulary(with_parts(model, settings, search), settings.tokenizer)


def derivative_in(model: ModelFolder, settings: ModelSettings) -> Derivative | None:
    """Run `derivative_of` on a file, and look for its other expert only if the file passes."""
    derivative = derivative_of(model, settings.is_base)
    if derivative or not model.spec.components.experts:
        return derivative
    return derivative_of(with_expert_files(model, settings), settings.is_base)


def blueprint_folder(spec: FamilySpec, size: str = "full") -> ModelFolder:
    """Return the family's bundled configs as a model with no weights, written to the cache once."""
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
            shutil.rmtree(made.path / spec.components.tokenizer)
        # Programs that clean caches delete the files, and leave the folders.
        if folder.exists() and not (folder / INDEX).exists():
            shutil.rmtree(folder, ignore_errors=True)
        rename(made.path, folder)


def _fitting_variants(path: Path, network: Network) -> tuple[str, list[FamilySpec]]:
    """Return the blueprint size that a denoiser matches, `full` first, and its variants."""
    variants = variants_of(network.layout.name)
    family, denoiser = variants[0], variants[0].components.denoiser
    advice = f"Use an ordinary {family.title} model."
    if network.obstacle:
        cause = f"{path} is {network.obstacle}, which Impasto cannot train."
        raise Refused(cause, f"{advice} {USE_ANOTHER}")
    for size in ("full", *family.sizes):
        if fitting := [
            spec
            for spec in variants
            if not network.differences(blueprint_config(spec, size, denoiser))
        ]:
            return size, fitting
    differences = describe_differences(network, blueprint_config(family, "full", denoiser))
    marks = (mark.what for mark in family.unsupported if network.sizes.get(mark.key) == mark.value)
    what = next(marks, f"a relative of {family.title} ({differences})")
    raise Refused(f"{path} is {what}, which Impasto cannot train.", advice)


def _choose_variant(
    contents: Contents, variants: list[FamilySpec], settings: ModelSettings
) -> FamilySpec:
    """Choose among variants of one size: by the settings, the metadata, then the file's name."""
    path = contents.path
    if settings.variant:
        if chosen := [spec for spec in variants if spec.full_name == settings.variant]:
            return chosen[0]
        raise BadSetting(
            "model.variant",
            f"{path} is a model of {variants[0].title}, and not {settings.variant}.",
            f"Set model.variant to {' or '.join(s.full_name for s in variants)}, or leave it out.",
        )
    with_experts = [spec for spec in variants if spec.components.experts]
    if settings.low_noise and not (variants := with_experts):
        raise BadSetting("model.low_noise", f"{path} is a whole model.", "Leave it out.")
    recorded = [spec for spec in variants if spec.full_name == contents.variant]
    named = [
        spec
        for variant, pattern in layouts()[variants[0].name].variant_names.items()
        for spec in variants
        if spec.variant == variant and re.search(pattern, model_name(path))
    ]
    return [*recorded, *named, *(with_experts if settings.expert else ()), *variants][0]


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
