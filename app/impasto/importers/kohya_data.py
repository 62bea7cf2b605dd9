"""sd-scripts' pictures and sample prompts, which lie in files of their own."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from impasto.importers import folders
from impasto.importers.conversion import Choice, Epochs, Folder
from impasto.importers.files import read_document
from impasto.importers.samples import KOHYA_FLAGS, prompt_line, put_samples
from impasto.importers.section import Section
from impasto.settings.config_file import read_text
from impasto_system.errors import Refused

_EXTENSIONS = "png jpg jpeg webp bmp avif jxl"
_MUSUBI_KEYS = """
    image_directory video_directory image_jsonl_file video_jsonl_file cache_directory
    control_directory target_frames frame_extraction
""".split()  # noqa: SIM905
# Its rule for a folder's name is Python's for a number, up to the first underscore.
_COUNTED_FOLDER = re.compile(r"\s*\+?0*([1-9]\d*)\s*(?:_(.*))?")


def put_data(args: Section) -> None:
    if file := args.companion("dataset_config"):
        put_data_set(args, read_document(file), file)
    elif not args.text("dataset_config"):
        _add_parent(args, "train_data_dir", False)
        if args.text("reg_data_dir") and not args.text("in_json"):
            _add_parent(args, "reg_data_dir", True)
    else:
        _add_stand_in(args)
    # Without a data set file, it never looks into a folder of masks.
    args.idle("train_data_dir", "reg_data_dir", "in_json", "conditioning_data_dir", "masked_loss")
    args.idle("dataset_repeats", "prior_loss_weight")
    if folders.has_regularisation(args.conversion):
        args.carry("prior_loss_weight", "prior.weight", 1.0)


def put_data_set(args: Section, document: Any, file: Path) -> None:
    """The innermost value wins: a subset's, its data set's, [general], then the config's."""
    conversion = args.conversion
    top = Section(conversion, document, file=file)
    if not isinstance(document.get("datasets"), list):
        cause = f"The data set of {conversion.file.name} has no [[datasets]]."
        raise Refused(cause, "Put that heading, with double brackets, above its subsets.")
    general = Section(conversion, document.get("general", {}), "general.", args, file=file)
    for number, table in enumerate(top.take("datasets"), start=1):
        data_set = Section(conversion, table, f"datasets[{number}].", general, file=file)
        if any(map(data_set.has, _MUSUBI_KEYS)):
            cause = f"{file.name} is for musubi-tuner, whose files are not read."
            raise Refused(cause, "Name its folders with --data.")
        first = len(conversion.folders)
        for place, subset in enumerate(data_set.take("subsets"), start=1):
            prefix = f"datasets[{number}].subsets[{place}]."
            earlier = conversion.folders[first:]
            _add_subset(Section(conversion, subset, prefix, data_set, file=file), earlier)
        if not conversion.folders and table is document["datasets"][-1]:
            _add_stand_in(data_set)


def _add_stand_in(section: Section) -> None:
    """Reads the settings of a config that names no pictures."""
    section.conversion.folders.append(folder := Folder("", "", _EXTENSIONS))
    _add_options(section, folder)


def _add_subset(subset: Section, earlier: list[Folder]) -> None:
    key = "num_repeats" if subset.has("num_repeats") else "dataset_repeats"
    if not subset.text("image_dir") and not subset.text("metadata_file"):
        subset.leave_all("left_out", "This subset names no image_dir.")
        return
    if subset.number("validation_split") >= 1:
        subset.leave_all("left_out", "Impasto measures validation loss on its own pictures.")
        return
    listing = subset.path("metadata_file")
    if listing:
        lists = (each.options.get("caption_list") for each in earlier)
        is_twin = any(each and each.value == listing for each in lists)
    else:
        is_twin = any(each.path == subset.path("image_dir") for each in earlier)
    if subset.whole(key, 1) < 1 or is_twin:
        subset.leave_all("idle")
        return
    is_regularisation = subset.choice(subset.flag("is_reg"), "is_reg")
    folder = folders.add_folder(subset, "image_dir", is_regularisation, _EXTENSIONS)
    folder.options["repeats"] = subset.choice(subset.whole(key, 1), key)
    if listing:
        folder.path = folder.path or str(Path(listing).parent)
        folders.add_caption_list(folder, subset, "metadata_file")
    else:
        folder.options["subfolders"] = Choice(False, [])
        folders.add_text_option(folder, "default_caption", subset, "class_tokens")
    # A data set that names such a folder is only accepted together with masked_loss.
    if subset.name("conditioning_data_dir").startswith("datasets["):
        folders.add_path_option(folder, "masks", subset, "conditioning_data_dir")
    _add_options(subset, folder)


def _add_parent(args: Section, key: str, is_regularisation: bool) -> None:
    """Of its folders, only those named like 10_name are trained on."""
    conversion = args.conversion
    parent = folders.add_folder(args, key, args.choice(is_regularisation, key), _EXTENSIONS)
    _add_options(args, parent)
    if not parent.path:
        return
    if args.text("in_json"):
        folders.add_caption_list(parent, args, "in_json")
        repeats = max(1, args.whole("dataset_repeats", 1))
        parent.options["repeats"] = args.choice(repeats, "dataset_repeats")
        return
    inside = []
    # A folder that cannot be listed has been flagged.
    with contextlib.suppress(OSError, ValueError):
        inside = sorted(path for path in Path(parent.path).iterdir() if path.is_dir())
    named = {path: match for path in inside if (match := _COUNTED_FOLDER.fullmatch(path.name))}
    if not named and is_regularisation and not conversion.is_flagged([parent.source]):
        conversion.folders.pop()
        args.differs(
            f"No regularisation pictures are trained, as in sd-scripts: {parent.path} has no "
            "folder named like 1_name.",
            key,
        )
        return
    if not named:
        # Impasto's own reading of folders' names is the nearest.
        del parent.options["name_repeats"], parent.options["caption_source"]
        args.differs(
            f"No folder named like 10_name was found in {parent.path}, so all pictures below it "
            "are trained. sd-scripts takes only such folders: import again once they are there.",
            *[key] * (not conversion.is_flagged([parent.source])),
        )
        return
    conversion.folders[-1:] = [
        replace(
            parent,
            path=str(path),
            options=parent.options
            | {
                "repeats": Choice(int(match[1]), []),
                "subfolders": Choice(False, []),
                "default_caption": Choice((match[2] or "").strip(), []),
            },
        )
        for path, match in named.items()
    ]


def _add_options(subset: Section, folder: Folder) -> None:
    if subset.get("resolution") is not None:
        folders.add_sizes(folder, subset, "resolution", [subset.get("resolution")])
    subset.idle("train_batch_size")
    subset.carry(
        "batch_size" if subset.whole("batch_size") else "train_batch_size", "train.batch_size", 1
    )
    folder.options["flip"] = subset.choice(subset.flag("flip_aug"), "flip_aug")
    subset.put("data.upscale", not subset.flag("bucket_no_upscale"), "bucket_no_upscale")
    if subset.flag("enable_bucket"):
        subset.mark("carried", "Impasto always uses buckets.", "enable_bucket")
    else:
        reason = "Pictures keep their shapes, in buckets. sd-scripts would crop all to one shape."
        subset.mark("changed", reason, "enable_bucket")
        subset.differs(reason)
    if subset.flag("alpha_mask") and "masks" not in folder.options:
        folder.options["mask_source"] = subset.choice("alpha", "alpha_mask")
    if subset.flag("alpha_mask") or "masks" in folder.options:
        subset.put("data.unmasked_weight", 0.0, "masked_loss", "alpha_mask")
    if share := subset.number("validation_split"):
        subset.conversion.held_out = subset.choice(share, "validation_split")
        subset.differs("Other pictures are held out for validation.", "validation_split")
        subset.carry("validate_every_n_steps", "validation.every", 0)
    else:
        subset.put("validation.pictures", 0, "validation_split")
    _add_captions(subset, folder)


def _add_captions(subset: Section, folder: Folder) -> None:
    options = folder.options
    options["fill_blank_captions"] = Choice(False, [])
    # It still takes its old misspelling.
    key = "caption_extention" if subset.text("caption_extention") else "caption_extension"
    subset.idle("caption_extension", "keep_tokens_separator")
    if folder.path and not subset.text("in_json") and "caption_list" not in options:
        folders.add_caption_extension(folder, subset, key, ".caption")
    for key in ("caption_prefix", "caption_suffix", "secondary_separator"):
        folders.add_text_option(folder, key, subset, key)
    rate, has_wildcards = subset.number("caption_dropout_rate"), subset.flag("enable_wildcard")
    options["caption_dropout"] = subset.choice(rate, "caption_dropout_rate")
    options["wildcards"] = subset.choice(has_wildcards, "enable_wildcard")
    lines = "random" if has_wildcards else "first"
    options["caption_lines"] = subset.choice(lines, "enable_wildcard")
    kept = subset.choice(subset.whole("keep_tokens"), "keep_tokens")
    separator = folders.separator_of(subset, "caption_separator")
    folders.add_shuffling(folder, subset, "shuffle_caption", kept, separator)
    if "secondary_separator" in options:
        options["tag_separator"] = separator
    # It takes the mark out only where it splits a caption into tags.
    drops_tags = any(map(subset.number, ("caption_tag_dropout_rate", "token_warmup_step")))
    if drops_tags or subset.flag("shuffle_caption"):
        folders.add_text_option(folder, "keep_tags_separator", subset, "keep_tokens_separator")
    has_templates = subset.flag("use_object_template") or subset.flag("use_style_template")
    has_templates |= subset.text("template").endswith("template")
    if subset.conversion.value("train.method") == "embedding" and not has_templates:
        options["trigger_insertion"] = Choice("off", [])


def put_sampling(args: Section) -> None:
    prompts = _prompts(args)
    # FLUX.1 has a guidance of its own, beside the usual scale.
    guidance = "guidance_scale" if args.conversion.like == "flux1-dev" else "scale"
    if not any(prompt.has(guidance) for prompt in prompts):
        guidance = "scale"
    put_samples(prompts, {"steps": "sample_steps", "guidance": guidance})
    args.idle("sample_every_n_steps")
    if not args.get("sample_prompts") and not prompts:
        args.put("sample.every", 0, "sample_prompts")
        args.idle("sample_every_n_epochs")
    elif epochs := args.number("sample_every_n_epochs"):
        args.put("sample.every", Epochs(epochs), "sample_every_n_epochs")
    else:
        args.put("sample.every", args.whole("sample_every_n_steps"), "sample_every_n_steps")


def _prompts(args: Section) -> list[Section]:
    conversion, key = args.conversion, "sample_prompts"
    common, file = None, None
    # kohya_ss holds the prompts themselves.
    if conversion.tool == "kohya_ss" and not args.name(key).startswith("--"):
        entries: list[Any] = _lines(args.text(key))
        args.mark("carried", "", *[key] * bool(entries))
    elif (file := args.companion(key, is_data=False)) is None:
        entries = []
    elif file.suffix.lower() == ".txt":
        entries = _lines(read_text(file))
    elif file.suffix.lower() == ".toml":
        common = Section(conversion, read_document(file).get("prompt"), "prompt.", file=file)
        entries = common.take("subset")
    else:
        entries = Section(conversion, {"prompts": read_document(file)}, file=file).take("prompts")
    tables = (
        prompt_line(each, " --", KOHYA_FLAGS) if isinstance(each, str) else each for each in entries
    )
    return [
        Section(conversion, table, f"prompts[{number}].", common, file=file)
        for number, table in enumerate(tables, start=1)
    ]


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip() and line[0] != "#"]
