"""OneTrainer's concepts and samples: lists in the config, or in files that it names."""

from impasto.importers import folders, samples
from impasto.importers.conversion import Choice, Folder
from impasto.importers.files import read_document
from impasto.importers.section import Section
from impasto.settings.config_file import read_text

_SAMPLE_NAMES = {"steps": "diffusion_steps", "guidance": "cfg_scale"}
_EXTENSIONS = "bmp jpg jpeg png tif tiff webp avif"


def put_concepts(config: Section) -> None:
    for concept in _entries(config, "concepts", "concept_file_name", "training_concepts"):
        if concept.text("type") == "VALIDATION" or concept.flag("validation_concept"):
            concept.leave_all("left_out", "Impasto measures validation loss on its own pictures.")
        elif concept.number(_balancing_key(concept), 1) <= 0:
            concept.leave_all("idle")
        elif concept.text("path"):
            _add_concept(config, concept)
        else:
            concept.leave_all("left_out", "This concept names no folder.")
    if not config.conversion.folders:
        config.conversion.folders.append(stand_in := Folder("", "", _EXTENSIONS))
        _add_sizes(stand_in, config, "resolution")
    config.put("data.upscale", True, "aspect_ratio_bucketing")
    if not config.flag("aspect_ratio_bucketing", True):
        reason = "Pictures keep their shapes, in buckets. OneTrainer would crop all to one shape."
        config.differs(reason, "aspect_ratio_bucketing")
    config.put("data.caption_lines", "random", "text.prompt_source")
    config.put("data.masks", "auto" if config.flag("masked_training") else "off", "masked_training")
    if config.flag("masked_training"):
        config.put("data.unmasked_weight", config.number("unmasked_weight", 0.1), "unmasked_weight")
    # It heeds unmasked_probability only for inpainting models.
    config.idle("unmasked_weight", "unmasked_probability", "resolution")


def put_samples(config: Section) -> None:
    entries = _entries(config, "samples", "sample_definition_file_name", "training_samples")
    for sample in entries:
        sample.idle("frames", "length")
    samples.put_samples(entries, _SAMPLE_NAMES | {"frames": ""})


def _entries(config: Section, key: str, file_key: str, usual_folder: str) -> list[Section]:
    """Those that are enabled."""
    conversion, file = config.conversion, None
    if config.get(key) is not None:
        tables = config.take(key)
        config.idle(file_key)
    elif file := config.companion(file_key, f"{usual_folder}/{key}.json", key == "concepts"):
        tables = Section(conversion, {key: read_document(file)}, file=file).take(key)
    else:
        tables = []
    entries = [
        Section(conversion, each, f"{key}[{n}].", file=file)
        for n, each in enumerate(tables, start=1)
    ]
    for entry in entries:
        entry.idle("enabled")
        if not entry.flag("enabled", True):
            entry.leave_all("idle")
    return [entry for entry in entries if entry.flag("enabled", True)]


def _add_concept(config: Section, concept: Section) -> None:
    is_prior = concept.text("type") == "PRIOR_PREDICTION"
    folder = folders.add_folder(concept, "path", concept.choice(is_prior, "type"), _EXTENSIONS)
    for option, key in (
        ("subfolders", "include_subdirectories"),
        ("flip", "image.enable_random_flip"),
    ):
        folder.options[option] = concept.choice(concept.flag(key), key)
    if is_prior:
        folder.options["balance"] = Choice(False, [])
        concept.put("prior.target", "model", "type")
        concept.put("prior.weight", concept.number("loss_weight", 1), "loss_weight")
    if config.conversion.value("train.method") == "embedding":
        folder.options["trigger_insertion"] = Choice("off", [])
    concept.idle("image.enable_resolution_override", "image.resolution_override")
    if concept.flag("image.enable_resolution_override"):
        _add_sizes(folder, concept, "image.resolution_override")
    else:
        _add_sizes(folder, config, "resolution")
    _add_repeats(concept, folder)
    _add_caption_source(concept, folder)
    kept = concept.choice(concept.whole("text.keep_tags_count", 1), "text.keep_tags_count")
    delimiter = folders.separator_of(concept, "text.tag_delimiter")
    folders.add_shuffling(folder, concept, "text.enable_tag_shuffling", kept, delimiter)
    if "tag_separator" in folder.options:
        # A space is put after the joiner in any case.
        joiner = delimiter.value.rstrip(" ") or delimiter.value
        folder.options["tag_joiner"] = concept.choice(joiner, "text.tag_delimiter")


def _balancing_key(concept: Section) -> str:
    return "repeats" if concept.has("repeats") else "balancing"


def _add_repeats(concept: Section, folder: Folder) -> None:
    key = _balancing_key(concept)
    # It draws one of the resolutions for each sample, where Impasto has an example for each.
    sizes = len(folder.sizes.value) if folder.sizes else 1
    choice = concept.choice(concept.number(key, 1) / sizes, key, "balancing_strategy")
    if concept.text("balancing_strategy", "REPEATS") == "REPEATS":
        folder.options["repeats"] = choice
    else:
        folder.samples = choice


def _add_caption_source(concept: Section, folder: Folder) -> None:
    key = "text.prompt_source"
    source = concept.text(key, "sample")
    concept.idle("text.prompt_path")
    concept.put("data.caption_lines", "random", key)
    if source == "filename":
        folder.options["caption_source"] = concept.choice("filename", key)
    elif source == "concept":
        file = concept.companion("text.prompt_path")
        if file and (text := read_text(file).strip()):
            folder.options["caption_source"] = concept.choice("default", key)
            folder.options["default_caption"] = concept.choice(text, "text.prompt_path")
        else:
            reason = "Captions come from the files beside the pictures: the concept has no prompts."
            concept.differs(reason, key)


def _add_sizes(folder: Folder, section: Section, key: str) -> None:
    folders.add_sizes(folder, section, key, section.text(key, "512").split(","))
