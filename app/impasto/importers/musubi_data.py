"""Imports musubi-tuner's dataset config: folders or lists of pictures, clips and controls."""

from pathlib import Path
from typing import Any

from impasto.dataset.captions.tables import json_rows
from impasto.importers import folders
from impasto.importers.conversion import Choice
from impasto.importers.files import is_here, read_document
from impasto.importers.kohya_data import data_sets_in, put_buckets
from impasto.importers.section import Section
from impasto.settings.config_file import read_text
from impasto.settings.values import as_list

_PICTURES = "png jpg jpeg webp bmp avif jxl"
_CLIPS = "mp4 webm avi mkv mov flv wmv m4v mpg mpeg"
_USUAL_SHAPE = [960, 544]
_FRAME_STEP = 4
# Known keys, reported as having no effect unless the code below uses them.
_UNDERSTOOD = """
    image_directory image_jsonl_file video_directory video_jsonl_file caption_extension
    enable_bucket bucket_no_upscale target_frames frame_extraction frame_stride frame_sample
    max_frames source_fps
"""


def put_data(args: Section) -> None:
    if file := args.companion("dataset_config"):
        put_data_set(args, read_document(file), file)
    args.put("validation.pictures", 0)


def put_data_set(args: Section, document: Any, file: Path) -> None:
    """Read a dataset config. The innermost value wins: dataset, [general], main config."""
    for data in data_sets_in(args, document, file):
        data.idle(*_UNDERSTOOD.split())
        kind = "video" if data.text("video_directory") or data.text("video_jsonl_file") else "image"
        if not (data.text(f"{kind}_directory") or data.text(f"{kind}_jsonl_file")):
            data.leave_all("left_out", "This data set names no folder.")
        elif data.whole("num_repeats", 1) < 1:
            data.leave_all("idle")
        else:
            _add_data_set(data, kind)


def _add_data_set(data: Section, kind: str) -> None:
    extensions = _CLIPS if kind == "video" else _PICTURES
    if data.text(key := f"{kind}_directory"):
        folder = folders.add_folder(data, key, extensions)
        folder.skips_uncaptioned = kind == "image"
        data.put("folder.subfolders", False)
        folders.put_caption_extension(data, "caption_extension", ".txt")
    else:
        _add_list(data, f"{kind}_jsonl_file", extensions)
    data.copy("num_repeats", "folder.repeats", 1)
    data.copy("batch_size", "train.batch_size", 1)
    folders.put_sizes(data, "resolution", [data.get("resolution", _USUAL_SHAPE)])
    if kind == "video":
        _put_frames(data)
    else:
        put_buckets(data)
        data.copy_path("control_directory", "folder.before")


def _add_list(data: Section, key: str, extensions: str) -> None:
    folder = folders.add_folder(data, key, extensions)
    listing, folder.path = folder.path, str(Path(folder.path).parent)
    folders.put_caption_list(data, key)
    rows = json_rows(read_text(Path(listing)), bare_text=False) if is_here(listing) else ()
    if any(column.startswith("control_path") for row in rows for column in row.values):
        data.differs(
            f"The control pictures that {Path(listing).name} lists are not used. Put them in a "
            "folder, named like the edited pictures, and name that as the folder's `before`.",
            key,
        )


def _put_frames(data: Section) -> None:
    """Choose the clips' length. musubi-tuner always sorts clips into buckets, and enlarges them."""
    data.put("data.upscale", True)
    data.put("data.buckets", True)
    is_whole = data.text("frame_extraction", "head") == "full"
    key, usual = ("max_frames", 129) if is_whole else ("target_frames", 1)
    lengths = {data.parse(key, each, int) for each in as_list(data.get(key, usual))}
    frames = (max(lengths) - 1) // _FRAME_STEP * _FRAME_STEP + 1
    if frames > data.conversion.value("data.frames", 0):
        data.conversion.choices["data.frames"] = Choice(frames, data.sources(key))
    if len(lengths) > 1:
        data.differs("Each clip is trained at one length: the longest that it has frames for.", key)
    reason = "A clip much longer than data.frames is trained in windows that are spread over it."
    data.differs(reason, "frame_extraction")
    if data.number("source_fps"):
        data.mark("carried", "Impasto reads each clip's own rate.", "source_fps")
    else:
        data.differs("Clips are retimed to data.fps, and keep their speed.", "source_fps")
