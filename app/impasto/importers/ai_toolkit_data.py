"""ai-toolkit's data sets and sample prompts."""

from pathlib import Path
from typing import Any

from impasto.importers import folders
from impasto.importers.conversion import Choice, Folder
from impasto.importers.samples import TOOLKIT_FLAGS, prompt_line, put_samples
from impasto.importers.section import Section
from impasto.settings.values import listed

_PICTURES = "jpg jpeg png webp"
_CLIPS = "mp4 avi mov webm mkv wmv m4v flv"
_SAMPLE_NAMES = {"steps": "sample_steps", "guidance": "guidance_scale", "frames": "num_frames"}


def add_data_set(data: Section) -> None:
    key = "dataset_path" if data.text("dataset_path") else "folder_path"
    # It reads `replacements` only for jobs of other kinds.
    data.idle("folder_path", "replacements")
    if not data.text(key):
        data.leave_all("left_out", "This data set names no folder.")
        return
    has_clips = data.whole("num_frames", 1) > 1 or data.flag("auto_frame_count")
    extensions = f"{_PICTURES} {_CLIPS}" if has_clips else _PICTURES
    folder = folders.add_folder(data, key, data.choice(data.flag("is_reg"), "is_reg"), extensions)
    if folder.path.lower().endswith(".json"):
        folder.path = str(Path(folder.path).parent)
        folders.add_caption_list(folder, data, key)
    # It adds a mirrored copy of each picture.
    copies = 2 if data.flag("flip_x") else 1
    repeats = max(1, data.whole("num_repeats", 1)) * copies
    folder.options["repeats"] = data.choice(repeats, "num_repeats", *["flip_x"] * (copies - 1))
    folder.options["flip"] = data.choice(data.flag("flip_x"), "flip_x")
    folders.add_sizes(folder, data, "resolution", listed(data.get("resolution", 512)))
    _add_captions(data, folder)
    _add_masks(data, folder)
    _add_before(data, folder)
    _put_frames(data)


def _add_captions(data: Section, folder: Folder) -> None:
    conversion = data.conversion
    if "regularisation" not in folder.options:
        folders.add_text_option(folder, "trigger", data, "trigger_word")
    data.idle("trigger_word", "caption_ext")
    folder.options["trigger_insertion"] = Choice("word", [])
    folders.add_text_option(folder, "default_caption", data, "default_caption")
    key = "caption_type" if data.text("caption_type") else "caption_ext"
    folders.add_caption_extension(folder, data, key, "txt")
    # It keeps these from being dropped, not from being shuffled.
    data.idle("keep_tokens")
    folders.add_shuffling(folder, data, "shuffle_tokens", Choice(0, []), Choice(",", []))
    if data.flag("shuffle_tokens") and (
        conversion.value("data.trigger") or data.get("trigger_word")
    ):
        data.differs("When tags are shuffled, an added trigger word moves with the first tag.")
    rate = data.number("caption_dropout_rate")
    folder.options["caption_dropout"] = data.choice(rate, "caption_dropout_rate")


def _add_masks(data: Section, folder: Folder) -> None:
    data.idle("mask_path", "mask_min_value", "invert_mask")
    if data.flag("alpha_mask"):
        folder.options["mask_source"] = data.choice("alpha", "alpha_mask")
    else:
        folders.add_path_option(folder, "masks", data, "mask_path")
    if data.flag("alpha_mask") or "masks" in folder.options:
        folder.options["invert_masks"] = data.choice(data.flag("invert_mask"), "invert_mask")
        data.put("data.unmasked_weight", data.number("mask_min_value"), "mask_min_value")


def _add_before(data: Section, folder: Folder) -> None:
    key = "control_path" if data.get("control_path") else "control_path_1"
    if isinstance(paths := data.get(key), list):
        first = Section(data.conversion, dict(enumerate(data.take(key), 1)), f"{data.name(key)}.")
        folders.add_path_option(folder, "before", first, "1")
        for number in range(2, len(paths) + 1):
            first.differs("An edit starts from the first control picture alone.", str(number))
    else:
        folders.add_path_option(folder, "before", data, key)


def _put_frames(data: Section) -> None:
    data.idle("num_frames", "fps", "shrink_video_to_frames", "do_i2v")
    if not data.conversion.like.startswith("wan"):
        return
    # Pictures are trained beside clips whatever the count.
    frames = data.choice(data.whole("num_frames", 1), "num_frames")
    if frames.value > data.conversion.value("data.frames", 0):
        data.conversion.choices["data.frames"] = frames
    if frames.value > 1 and data.flag("shrink_video_to_frames", True):
        reason = "Clips keep their speed: a part is trained, not the whole made shorter."
        data.differs(reason, "shrink_video_to_frames")
    elif frames.value > 1:
        data.carry("fps", "data.fps", 24.0)
    if data.conversion.like.endswith("ti2v-5b"):
        data.carry("do_i2v", "model.image_to_video", False)


def put_sampling(job: Section, table: dict[str, Any]) -> None:
    common = inner_table(job, table, "sample")
    entries = common.take("samples") or common.take("prompts")
    tables = map(_sample_table, entries)
    samples = [
        Section(job.conversion, each, f"sample.prompts[{number}].", common)
        for number, each in enumerate(tables, start=1)
    ]
    is_video = job.conversion.like.startswith("wan")
    common.idle("num_frames", "fps")
    put_samples(samples, _SAMPLE_NAMES if is_video else _SAMPLE_NAMES | {"frames": ""})
    for sample in samples:
        if picture := sample.path("ctrl_img"):
            sample.put("sample.picture", picture, "ctrl_img")


def _sample_table(entry: Any) -> Any:
    """Options in a prompt win over the keys beside it."""
    table = {"prompt": entry} if isinstance(entry, str) else entry
    if isinstance(table, dict) and isinstance(table.get("prompt"), str):
        return table | prompt_line(table["prompt"], "--", TOOLKIT_FLAGS)
    return table


def inner_table(job: Section, table: Any, *keys: str) -> Section:
    for key in keys:
        table = (table.get(key) or {}) if isinstance(table, dict) else table
    return Section(job.conversion, table, f"{'.'.join(keys)}.")
