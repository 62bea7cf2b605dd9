"""Opens the model that the user named: a catalog name, a hub id, a folder or a file."""

import difflib
from dataclasses import replace
from pathlib import Path

from impasto.models import library
from impasto.models.distilled import untrainable
from impasto.models.folder import ModelFolder
from impasto.models.hub import download
from impasto.models.layouts import layouts
from impasto.models.single_file.experts import with_expert
from impasto.models.single_file.lineage import Derivative, derivative_of, with_named_scheduler
from impasto.models.single_file.parts import named_parts
from impasto.models.single_file.reading import (
    blueprint_folder,
    derivative_in,
    open_checkpoint,
    recognise,
)
from impasto.models.specs import (
    all_specs,
    catalog_models,
    spec_of_catalog_model,
    unhosted_models,
    variants_of,
)
from impasto.settings.overrides import BadSetting, Overrides
from impasto.settings.schema import NO_ADAPTER, ModelSettings
from impasto.settings.values import is_hub_id
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import Reporter


def normalise_source(source: str) -> str:
    """Return an absolute path or a hub id, which means the same from any working folder."""
    path = Path(source).expanduser()
    # A run or data folder that happens to be called "sdxl" must not hide the catalog's model.
    if source.lower() in catalog_models() and not (path / "model_index.json").exists():
        return catalog_models()[source.lower()].hub_id
    if path.exists():
        return str(path.absolute())
    hub_id = source.removeprefix("https://huggingface.co/").rstrip("/")
    if is_hub_id(hub_id):
        return hub_id
    if file := library.only_file_called(source):
        return str(file)
    if source.lower() in unhosted_models():
        model, _ = unhosted_models()[source.lower()]
        raise Refused(
            f"Impasto does not download {model.title}, which is published at {model.page}.",
            "Get it there, and name its file as the model. A merge of it works too.",
        )
    nearest = difflib.get_close_matches(source.lower(), catalog_models(), n=1)
    advice = f"Name a file, a folder, a Hugging Face id or one of {', '.join(catalog_models())}."
    raise Refused(
        f"The model {source} was not found.",
        f"Did you mean {nearest[0]}? {advice}" if nearest else advice,
        action("find a folder's files by their names alone", "models add", "FOLDER"),
    )


def describe_model(source: str, settings: ModelSettings) -> ModelFolder:
    """Open a model, downloading no more than its index and configs."""
    source = normalise_source(source)
    if Path(source).is_file():
        model = open_checkpoint(Path(source), settings)
    elif Path(source).is_absolute():
        if library.holds_models(Path(source)):
            raise Refused(
                f"{source} is a folder in which models are kept, and not one model.",
                "Add it to the library, and name one of its models.",
                action("add it and list them", "models add", source),
            )
        model = _with_replacements(ModelFolder.open(Path(source)), settings)
        model.check_complete()
    else:
        model = _with_replacements(download.fetch_description(source), settings)
    model.check_supported()
    return model if model.checkpoint else with_named_scheduler(model)


def check_base_model(source: str, settings: ModelSettings) -> None:
    """Refuse a relative, or a distilled model with no training adapter. It downloads no weights.

    It is for new runs and plans. A run that was begun on such a model still opens.
    """
    source = normalise_source(source)
    if spec := spec_of_catalog_model(source):
        is_distilled = any(each.is_distilled for each in spec.models if each.hub_id == source)
        if is_distilled and settings.training_adapter == NO_ADAPTER:
            raise Derivative(spec).refusal(f"Without a training adapter, {source}")
        return
    for spec in all_specs().values():
        is_listed = source.lower() in map(str.lower, spec.distilled_ids)
        if is_listed and settings.training_adapter in (None, NO_ADAPTER):
            raise Derivative(spec).refusal(source)
    if Path(source).is_file():
        model = recognise(Path(source), settings)
        derivative = derivative_in(model, settings)
    else:
        model = describe_model(source, settings)
        derivative = derivative_of(model, settings.is_base)
    if derivative := untrainable(derivative, model, settings):
        raise derivative.refusal(source)


def sketch_model(source: str, settings: ModelSettings) -> ModelFolder:
    """Open enough of a model for a plan. A catalog model needs no network for that."""
    if model := catalog_blueprint(normalise_source(source)):
        return _with_replacements(model, settings)
    return describe_model(source, settings)


def catalog_blueprint(hub_id: str) -> ModelFolder | None:
    """Describe a catalog model from the bundled configs."""
    spec = spec_of_catalog_model(hub_id)
    return with_named_scheduler(blueprint_folder(spec), hub_id) if spec else None


def needs_download(source: str, settings: ModelSettings) -> bool:
    model = describe_model(source, settings)
    is_local = Path(normalise_source(source)).is_absolute()
    return bool(model.missing) if is_local else not download.is_downloaded(model)


def fetch_model(source: str, reporter: Reporter, settings: ModelSettings) -> ModelFolder:
    """Open the whole model, downloading what is not here yet."""
    source = normalise_source(source)
    model = describe_model(source, settings)
    if not Path(source).is_absolute():
        return download.fetch_weights(source, model, reporter)
    if model.missing:
        try:
            download.fetch_components(download.source_of_parts(model.spec), model, reporter)
        except ImpastoError as error:
            lack = model.lack()
            cause, advice = f"{lack.cause} {error.cause}", f"{lack.advice} {error.advice}"
            raise Refused(cause, advice, *lack.actions, *error.actions) from error
        model = describe_model(source, settings)
        model.check_complete()
    return model


def chosen_files(model: ModelFolder, settings: ModelSettings) -> Overrides:
    """Return `[model]` settings that pin a run to these files, whatever the library gains later."""
    components = model.spec.components
    places = {
        name: str(part.place)
        for name, part in model.parts.items()
        if part.place != model.checkpoint and name not in components.experts.values()
    }
    chosen = {
        "vae": places.pop(components.autoencoder or "", None),
        "text_encoders": list(dict.fromkeys(places.values())),
    }
    for key in ("tokenizer", "low_noise"):
        if name := getattr(settings, key):
            chosen[key] = str(Path(name).expanduser().absolute())
    return {key: value for key, value in chosen.items() if value}


def file_notices(model: ModelFolder) -> list[str]:
    """Report the guessed variant, prediction type and parts, since headers can be ambiguous."""
    spec, notices = model.spec, []
    # A layout may have inherited the names of another family's variants.
    variants = {each.variant for each in variants_of(spec.name)}
    if model.checkpoint and variants & layouts()[spec.name].variant_names.keys():
        notices.append(
            f"{model.checkpoint.name} is taken as {spec.title} ({spec.full_name}). "
            "If it is another variant, set model.variant."
        )
    if model.is_noise_guessed and spec.objective == "diffusion":
        notices.append(
            "Only the model's name says that it is a v-prediction model. It is trained as one "
            "unless model.prediction says otherwise."
        )
    places = {name: part.place for name, part in model.parts.items()} | model.folders
    if set(places.values()) - {model.checkpoint}:
        listed = "; ".join(f"{name} from {place}" for name, place in places.items())
        notices.append(
            f"This run reads {listed}. To use other files, set model.vae or model.text_encoders."
        )
    return notices


def _with_replacements(model: ModelFolder, settings: ModelSettings) -> ModelFolder:
    """Apply to a diffusers model the settings that choose its expert or replace its parts."""
    for key in ("tokenizer", "low_noise", "variant"):
        if getattr(settings, key):
            cause = f"model.{key} applies only to a model that is given as a file."
            raise BadSetting(f"model.{key}", cause, "Leave it out.")
    model = with_expert(model, settings.expert)
    return replace(model, parts=named_parts(model, settings))
