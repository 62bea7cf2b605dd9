"""Says why a file that looks like media or captions is not used."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from impasto.dataset.media import formats

Reason = Literal[
    "unused_archive",
    "unused_media",
    "unused_hidden",
    "unused_side_picture",
    "orphan_caption",
    "unused_caption",
    "unused_sidecar",
    "unused_table",
]


TABLE_ENDINGS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
NAMED_FOR_CAPTIONS = re.compile(r"meta|caption|prompt")
_BY_ENDING: dict[Reason, str] = {
    "unused_archive": "zip|7z|rar|tar|tgz|gz|xz|zst|bz2|cb[rz7]|parquet|arrow",
    "unused_media": "pdf|ai|[ew]mf|ic(o|ns)|wdp|bpg|flif|dcm|fits|dpx|heics|swf|braw|r3d|ins[pv]"
    "|h?26[45]|hevc|mjpe?g|obu|crdownload",
    "unused_table": "xlsx?|ods|numbers",
}
_CAPTION_ENDING = re.compile(r"txt|text|captions?|cap|tags?|prompt|wd14.*|rtf|docx?|odt")
_NO_CAPTION = re.compile(r"(read ?me|licen[cs]e|copying|credits|changelog)\b", re.IGNORECASE)
# Caches and sidecars. There may be one per picture, so they are not opened to check their format.
_NEVER_MEDIA = ("npz", "npy", "safetensors", "pt", "xmp", "aae", "db", "thm", "lrv")
# These are taken for config files, unless named for captions or after a picture.
_STRUCTURED = ("toml", "yaml", "yml", "xml")


def why_unused(file: Path, picture_names: Collection[str]) -> Reason | None:
    """Classify a file, given the lower-case names and stems of the pictures beside it."""
    stem, ending = file.stem.lower(), file.suffix.lower().removeprefix(".")
    if ending in _NEVER_MEDIA:
        return None
    is_text = bool(_CAPTION_ENDING.fullmatch(ending))
    if stem in picture_names and (is_text or ending in (*_STRUCTURED, "md")):
        return "unused_caption"
    if ending in _STRUCTURED:
        return "unused_table" if NAMED_FOR_CAPTIONS.search(stem) else None
    if is_text:
        return None if _NO_CAPTION.match(stem) else "orphan_caption"
    for reason, endings in _BY_ENDING.items():
        if re.fullmatch(endings, ending):
            return reason
    start = formats.first_bytes(file)
    return "unused_media" if formats.format_of(start) or formats.starts_like_clip(start) else None
