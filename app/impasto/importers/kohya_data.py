"""Imports sd-scripts' datasets, which may be in a file of their own."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from impasto.importers import folders, shared
from impasto.importers.conversion import Choice, Folder
from impasto.importers.files import read_document
from impasto.importers.recognise import is_musubi_data_set
from impasto.importers.section import Section, numbered
from impasto_system.errors import Refused

_EXTENSIONS = "png jpg jpeg webp bmp avif jxl"
# sd-scripts reads a folder's repeats with Python's int(), up to the first underscore.
_COUNTED_FOLDER = re.compile(r"\s*\+?0*([1-9]\d*)\s*(?:_(.*))?")


def put_data(args: Section) -> None:
    if file := args.companion("dataset_config"):
        put_data_set(args, read_document(file), file)
    elif args.text("dataset_config"):
        _add_stand_in(args)
    else:
        _add_parent(args, "train_data_dir")
        if args.text("reg_data_dir") and not args.text("in_json"):
            _add_parent(args, "reg_data_dir")
    if any(folder.is_regularisation for folder in args.conversion.folders):
        args.copy("prior_loss_weight", "prior.weight", 1.0)


def put_data_set(args: Section, document: Any, file: Path) -> None:
    """Read a dataset config. The innermost value wins: subset, dataset, [general], main config."""
    conversion, data_set = args.conversion, None
    if is_musubi_data_set(document):
        cause = f"{file.name} is a data set of musubi-tuner, which {conversion.tool} cannot read."
        raise Refused(cause, "Import it alone, or with musubi-tuner's own config.")
    for data_set in data_sets_in(args, document, file):
        first, name = len(conversion.folders), f"{data_set.prefix}subsets"
        for subset in numbered(conversion, name, data_set.take("subsets"), data_set, file):
            _add_subset(subset, earlier=conversion.folders[first:])
    if data_set and not conversion.folders:
        _add_stand_in(data_set)


def data_sets_in(args: Section, document: Any, file: Path) -> Iterator[Section]:
    """Yield a dataset config's [[datasets]], which inherit from [general] and then from `args`."""
    conversion = args.conversion
    top = Section(conversion, document, file=file)
    if not isinstance(document.get("datasets"), list):
        cause = f"The data set of {conversion.file.name} has no [[datasets]]."
        raise Refused(cause, "Put that heading, with double brackets, above its folders.")
    general = Section(conversion, document.get("general", {}), "general.", args, file=file)
    return numbered(conversion, "datasets", top.take("datasets"), general, file)


def _add_stand_in(section: Section) -> None:
    """Add a placeholder folder, to carry the options of a config that names no pictures."""
    section.conversion.folders.append(Folder())
    _add_options(section)


def _add_subset(subset: Section, earlier: list[Folder]) -> None:
    if not subset.text("image_dir") and not subset.text("metadata_file"):
        subset.leave_all("left_out", "This subset names no image_dir.")
        return
    if subset.number("validation_split") >= 1:
        subset.leave_all("left_out", shared.OWN_VALIDATION)
        return
    if listing := subset.path("metadata_file"):
        is_twin = any(each.overrides().get("caption_list") == listing for each in earlier)
    else:
        is_twin = any(each.path == subset.path("image_dir") for each in earlier)
    repeats = "num_repeats" if subset.has("num_repeats") else "dataset_repeats"
    if subset.whole(repeats, 1) < 1 or is_twin:
        subset.leave_all("idle")
        return
    folder = folders.add_folder(subset, "image_dir", _EXTENSIONS)
    subset.carry("is_reg", "folder.regularisation", False)
    subset.copy(repeats, "folder.repeats", 1)
    if listing:
        folder.path = folder.path or str(Path(listing).parent)
        folders.put_caption_list(subset, "metadata_file")
    else:
        subset.put("folder.subfolders", False)
        folders.put_text(subset, "class_tokens", "default_caption")
    # Only a dataset config can name a folder of masks, and then masked_loss must be on.
    if subset.name("conditioning_data_dir").startswith("datasets["):
        subset.copy_path("conditioning_data_dir", "folder.masks")
    _add_options(subset)


def _add_parent(args: Section, key: str) -> None:
    """Add those of a folder's subfolders that are named like 10_name."""
    conversion, parent = args.conversion, folders.add_folder(args, key, _EXTENSIONS)
    if key == "reg_data_dir":
        args.put("folder.regularisation", True, key)
    _add_options(args)
    if not parent.path:
        return
    is_found = not conversion.is_flagged(parent.source)
    if args.text("in_json"):
        folders.put_caption_list(args, "in_json")
        args.put("folder.repeats", max(1, args.whole("dataset_repeats", 1)), "dataset_repeats")
    elif subfolders := _counted_subfolders(parent):
        conversion.folders[-1:] = subfolders
    elif parent.is_regularisation and is_found:
        conversion.folders.pop()
        reason = f"No regularisation pictures are trained, as in sd-scripts: {parent.path} has no"
        args.differs(f"{reason} folder named like 1_name.", key)
    else:
        # Fall back on Impasto's own handling of folder names, which is the closest match.
        del parent.options["name_repeats"], parent.options["caption_source"]
        conversion.differs(
            f"No folder named like 10_name was found in {parent.path}, so all pictures below it "
            "are trained. sd-scripts takes only such folders: import again once they are there.",
            [parent.source] if is_found else [],
        )


def _counted_subfolders(parent: Folder) -> list[Folder]:
    try:
        paths = sorted(path for path in Path(parent.path).iterdir() if path.is_dir())
    except (OSError, ValueError):  # The missing path was flagged already.
        return []
    found = []
    for path in paths:
        if match := _COUNTED_FOLDER.fullmatch(path.name):
            repeats, subject = match.groups("")
            own = {"repeats": int(repeats), "subfolders": False, "default_caption": subject.strip()}
            options = parent.options | {option: Choice(value) for option, value in own.items()}
            found.append(replace(parent, path=str(path), options=options))
    return found


def _add_options(subset: Section) -> None:
    folder = subset.conversion.folder
    subset.idle("train_batch_size")
    if subset.get("resolution") is not None:
        folders.put_sizes(subset, "resolution", [subset.get("resolution")])
    batch_size = "batch_size" if subset.whole("batch_size") else "train_batch_size"
    subset.copy(batch_size, "train.batch_size", 1)
    subset.copy("flip_aug", "folder.flip", False)
    put_buckets(subset)
    if subset.flag("alpha_mask") and "masks" not in folder.options:
        subset.put("folder.mask_source", "alpha", "alpha_mask")
    if subset.flag("alpha_mask") or "masks" in folder.options:
        subset.put("data.unmasked_weight", 0.0, "masked_loss", "alpha_mask")
    if share := subset.number("validation_split"):
        subset.conversion.held_out = Choice(share, subset.sources("validation_split"))
        subset.differs("Other pictures are held out for validation.", "validation_split")
        subset.idle("validate_every_n_epochs")
        subset.carry("validate_every_n_steps", "validation.every", 0)
        if not subset.whole("validate_every_n_steps"):
            subset.copy("validate_every_n_epochs", "validation.every_epochs", 1)
    else:
        subset.put("validation.pictures", 0, "validation_split")
    _add_captions(subset, folder)


def put_buckets(data: Section) -> None:
    has_buckets = folders.put_buckets(data, "enable_bucket", False)
    keeps_size = has_buckets and data.flag("bucket_no_upscale")
    data.put("data.upscale", not keeps_size, "bucket_no_upscale")


def _add_captions(subset: Section, folder: Folder) -> None:
    subset.idle("caption_extension", "keep_tokens", "caption_separator", "keep_tokens_separator")
    subset.put("folder.fill_blank_captions", False)
    if folder.path and not subset.text("in_json") and "caption_list" not in folder.options:
        # sd-scripts still accepts its old misspelling, caption_extention.
        key = "caption_extention" if subset.text("caption_extention") else "caption_extension"
        folders.put_caption_extension(subset, key, ".caption")
    for key in ("caption_prefix", "caption_suffix", "secondary_separator"):
        folders.put_text(subset, key, key)
    subset.copy("caption_dropout_rate", "folder.caption_dropout", 0.0)
    subset.copy("enable_wildcard", "folder.wildcards", False)
    lines = "random" if subset.flag("enable_wildcard") else "first"
    subset.put("folder.caption_lines", lines, "enable_wildcard")
    varies_tags = folders.put_shuffling(subset, "shuffle_caption")
    varies_tags |= folders.put_tag_dropout(subset, "caption_tag_dropout_rate")
    if varies_tags:
        subset.put("folder.keep_tags", max(0, subset.whole("keep_tokens")), "keep_tokens")
    if varies_tags or "secondary_separator" in folder.options:
        separator = subset.exact_text("caption_separator", ",")
        subset.put("folder.tag_separator", separator, "caption_separator")
    # sd-scripts removes keep_tokens_separator only when it splits a caption into tags.
    if varies_tags or subset.number("token_warmup_step"):
        folders.put_text(subset, "keep_tokens_separator", "keep_tags_separator")
    has_templates = subset.flag("use_object_template") or subset.flag("use_style_template")
    has_templates |= subset.text("template").endswith("template")
    if subset.conversion.method == "embedding" and not has_templates:
        subset.put("folder.trigger_insertion", "off")
