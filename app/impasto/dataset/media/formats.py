"""Which files are pictures or clips, what to call them, and why one cannot be read."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from PIL import Image

from impasto.dataset.media.timing import Timing
from impasto_system.text import counted

# An allowlist, since Pillow would otherwise start Ghostscript for a PostScript file.
# TGA has no signature, so it is tried last.
DECODERS = (
    *("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "JXL", "TIFF", "BMP", "GIF"),
    *("JPEG2000", "PSD", "PPM", "QOI", "DDS", "PCX", "TGA"),
)
COPY_AGAIN = "Copy or download it again."
EXPORT = "Export it as PNG or JPEG."

EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".heif", ".hif", ".jxl", ".tif", ".tiff"),
    *(".jpe", ".jfi", ".jfif", ".jif", ".pjp", ".pjpeg", ".mpo", ".apng", ".bmp", ".dib", ".gif"),
    *(".jp2", ".j2k", ".jpf", ".jpx", ".psd", ".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".qoi"),
    *(".dds", ".pcx", ".tga", ".avifs"),
)
# Those that Impasto 0.1.0 read.
FIRST_CLIP_EXTENSIONS = (
    *(".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts"),
    *(".wmv", ".flv", ".ogv", ".3gp"),
)
CLIP_EXTENSIONS = (
    *FIRST_CLIP_EXTENSIONS,
    *(".3g2", ".ts", ".m2t", ".tod", ".vob", ".mpe", ".m2v"),
    *(".m1v", ".mxf", ".dv", ".qt", ".f4v", ".asf", ".wtv", ".divx", ".ogm", ".rm", ".rmvb"),
    *(".y4m", ".ivf", ".nut", ".gifv"),
)
# Browsers save pictures from some sites as .jpg_large.
_READABLE = re.compile("|".join([r"\.(jpe?g|png)[_-][a-z]+", *map(re.escape, EXTENSIONS)]))
# Matched by extension, because most raw files would open as a TIFF that holds only a thumbnail.
_UNSUPPORTED = {
    "a camera's raw file": re.compile(
        r"\.(3fr|arw|cr[23w]|dcr|dng|erf|fff|gpr|iiq|kdc|mef|mos|mrw|nef|nrw|orf|pef|raf|raw"
        r"|rw[2l]|sr[2fw]|x3f)"
    ),
    "an editor's own document": re.compile(r"\.(afphoto|clip|kra|ora|pdn|procreate|psb|xcf)"),
    "a vector drawing": re.compile(r"\.(eps|svgz?)"),
    "a high dynamic range picture": re.compile(r"\.(exr|hdr|jxr)"),
}
_SIGNATURES = {
    "JPEG": re.compile(rb"\xff\xd8\xff"),
    "PNG": re.compile(rb"\x89PNG"),
    "GIF": re.compile(rb"GIF8[79]a"),
    "WebP": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "AVIF": re.compile(rb"....ftypavi[fs]", re.DOTALL),
    "HEIC": re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", re.DOTALL),
    "TIFF": re.compile(rb"II[*+]\0|MM\0[*+]"),
    "JPEG XL": re.compile(rb"\xff\x0a|\0\0\0\x0cJXL "),
    "Photoshop": re.compile(rb"8BPS"),
}
# MP4 and MOV, Matroska, AVI, MPEG program and transport streams, ASF, FLV.
_CLIP_SIGNATURE = re.compile(
    rb"....ftyp(?!M4A )|\x1aE\xdf\xa3|RIFF....AVI |\0\0\x01\xba|(G.{187}){2}G|0&\xb2u|FLV\x01",
    re.DOTALL,
)


def has_picture_extension(name: str) -> bool:
    return bool(_READABLE.fullmatch(PurePath(name).suffix.lower()) or why_unsupported(name))


def names_media(name: str) -> bool:
    return has_picture_extension(name) or is_clip(name)


def is_clip(name: str) -> bool:
    return name.lower().endswith(CLIP_EXTENSIONS)


def first_bytes(file: Path) -> bytes:
    """Read enough to identify the format. Return b"" for an unreadable file, pipe or device."""
    try:
        if not file.is_file():
            return b""
        with file.open("rb") as content:
            return content.read(512)
    except OSError:
        return b""


def format_of(start: bytes) -> str | None:
    """Name the format that a file's first bytes announce."""
    return next((name for name, signature in _SIGNATURES.items() if signature.match(start)), None)


def starts_like_clip(start: bytes) -> bool:
    return not format_of(start) and bool(_CLIP_SIGNATURE.match(start))


def why_unsupported(name: str) -> tuple[str, str] | None:
    """Return the problem and the advice if the extension is an unsupported format, such as raw."""
    extension = PurePath(name).suffix.lower()
    for kind, extensions in _UNSUPPORTED.items():
        if extensions.fullmatch(extension):
            return f"it is {kind}", EXPORT
    return None


def why_unknown(start: bytes) -> tuple[str, str]:
    """Return the problem and the advice for a file that no decoder recognised."""
    name = format_of(start)
    if not start:
        return "the file is empty", COPY_AGAIN
    if name == "JPEG XL" and "JXL" not in Image.OPEN:
        advice = "Install the Python package pillow-jxl-plugin, or export it as PNG or JPEG."
        return "it is a JPEG XL picture, and that decoder is not installed", advice
    if name:
        problem = f"it is cut off, damaged or a kind of {name} file that cannot be read"
        return problem, "Copy it again, or export it as an 8-bit PNG or JPEG."
    if starts_like_clip(start):
        return "it is a clip under a picture's name", "Give it a clip's ending, such as .mp4."
    if re.search(rb"<(!doctype html|html|head|body)", start, re.IGNORECASE):
        return "it is a web page, not a picture", "Save the picture itself from the browser."
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not a picture", "Run `git lfs pull` in its folder."
    return "it is not a picture", "Remove it, or copy it again."


def counted_media(timings: Sequence[Timing | None]) -> str:
    """Word a count like "3 pictures and 2 clips". A timing of None is a picture."""
    pictures = timings.count(None)
    return pictures_and_clips(pictures, len(timings) - pictures)


def pictures_and_clips(pictures: int, clips: int) -> str:
    if pictures and clips:
        return f"{counted(pictures, 'picture')} and {counted(clips, 'clip')}"
    return counted(clips, "clip") if clips else counted(pictures, "picture")


def media_noun(names: Iterable[str]) -> str:
    """Say what to call any one of these files: "picture", "clip" or "picture or clip"."""
    kinds = {"clip" if is_clip(name) else "picture" for name in names}
    return " or ".join(sorted(kinds, reverse=True)) or "picture"


def media_plural(names: Iterable[str]) -> str:
    return f"{media_noun(names).replace(' or ', 's and ')}s"


def caption_example(names: Iterable[str]) -> str:
    return "cat.txt for cat.mp4" if media_noun(names) == "clip" else "cat.txt for cat.jpg"
