"""OneTrainer's concepts and samples: lists in the config, or in files that it names."""

from impasto.settings.config_file import read_text
from impasto.settings.importers import shared
from impasto.settings.importers.conversion import Folder
from impasto.settings.importers.files import read_document
from impasto.settings.importers.section import Section

_SAMPLE_NAMES = {"steps": "diffusion_steps", "guidance": "cfg_scale"}


def put_concepts(config: Section) -> None:
    for concept in _entries(config, "concepts", "concept_file_name", "training_concepts"):
        if concept.text("type") == "VALIDATION" or concept.flag("validation_concept"):
            concept.leave_all("left_out", "Impasto holds out its own validation pictures.")
        elif concept.text("path"):
            _add_concept(config, concept)
        else:
            concept.leave_all("left_out", "This concept names no folder.")
    if not config.conversion.folders:
        _add_sizes(config, "resolution", "")
    config.put("data.upscale", True, "aspect_ratio_bucketing")
    if not config.flag("aspect_ratio_bucketing", True):
        config.mark("changed", "Pictures keep their shapes, in buckets.", "aspect_ratio_bucketing")
    config.put("data.caption_lines", "random", "text.prompt_source")
    config.put("data.masks", "auto" if config.flag("masked_training") else "off", "masked_training")
    if config.flag("masked_training"):
        config.carry("unmasked_weight", "data.unmasked_weight", 0.1)
        if config.number("unmasked_probability", 0.1):
            config.mark("left_out", "A mask counts at every step.", "unmasked_probability")
    config.idle("unmasked_weight", "unmasked_probability", "resolution")


def put_samples(config: Section) -> None:
    samples = _entries(config, "samples", "sample_definition_file_name", "training_samples")
    for sample in samples:
        sample.idle("frames", "length")
    shared.put_samples(samples, _SAMPLE_NAMES | {"frames": ""})


def _entries(config: Section, key: str, file_key: str, usual_folder: str) -> list[Section]:
    """Those that are enabled."""
    conversion = config.conversion
    if config.get(key) is not None:
        tables = config.take(key)
        config.idle(file_key)
    elif file := config.companion(file_key, f"{usual_folder}/{key}.json"):
        tables = Section(conversion, {key: read_document(file)}).take(key)
    else:
        tables = []
    entries = [Section(conversion, each, f"{key}[{n}].") for n, each in enumerate(tables, start=1)]
    for entry in entries:
        entry.idle("enabled")
        if not entry.flag("enabled", True):
            entry.leave_all("idle")
    return [entry for entry in entries if entry.flag("enabled", True)]


def _add_concept(config: Section, concept: Section) -> None:
    is_prior = concept.text("type") == "PRIOR_PREDICTION"
    folder = shared.add_folder(concept, "path", concept.choice(is_prior, "type"))
    folder.reads_subfolders = concept.flag("include_subdirectories")
    if folder.reads_subfolders:
        concept.mark("carried", "Impasto reads a folder to any depth.", "include_subdirectories")
    if is_prior:
        concept.put("prior.target", "model", "type")
        concept.carry("loss_weight", "prior.weight", 1.0)
    _put_repeats(concept, folder)
    _put_caption_source(concept, folder)
    concept.put("data.flip", concept.flag("image.enable_random_flip"), "image.enable_random_flip")
    shared.put_tag_shuffling(concept, "text.enable_tag_shuffling", "text.keep_tags_count", 1)
    concept.idle("image.enable_resolution_override", "image.resolution_override")
    if concept.flag("image.enable_resolution_override"):
        _add_sizes(concept, "image.resolution_override", folder.path)
    else:
        _add_sizes(config, "resolution", folder.path)


def _put_repeats(concept: Section, folder: Folder) -> None:
    key = "repeats" if concept.has("repeats") else "balancing"
    if concept.text("balancing_strategy", "REPEATS") == "REPEATS":
        folder.options["repeats"] = concept.choice(
            concept.number(key, 1), key, "balancing_strategy"
        )
    else:
        reason = "Each picture is seen once an epoch. Set the folder's repeats for the mix."
        concept.mark("attention", reason, key, "balancing_strategy")


def _put_caption_source(concept: Section, folder: Folder) -> None:
    key = "text.prompt_source"
    source = concept.text(key, "sample")
    concept.idle("text.prompt_path")
    if source == "sample":
        concept.put("data.caption_lines", "random", key)
    elif source == "concept" and (file := concept.companion("text.prompt_path")):
        first, *others = read_text(file).strip().splitlines() or [""]
        note = "Only its first line is used." * bool(others)
        folder.caption = concept.choice(first.strip(), "text.prompt_path", note=note)
        concept.mark("changed", "A caption file beside a picture is read all the same.", key)
    else:
        concept.mark("attention", "Impasto needs a .txt caption beside each picture.", key)


def _add_sizes(section: Section, key: str, folder: str) -> None:
    shapes = section.text(key, "512").split(",")
    shared.add_sizes(section, key, folder, shapes)
    if len(shapes) > 1:
        note = "An epoch shows each picture at every size, not at one, so it has more steps."
        section.mark("changed", note, key)
