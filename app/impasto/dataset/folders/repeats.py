"""Reads repeats and a subject from a folder that is named like `10_ohwx woman`."""

import re
from collections.abc import Sequence

from impasto_system.text import valid_unicode

MAX_FOLDER_REPEATS = 1000

# Matches 10_name, but not a series number (01_intro) or several numbers (12_25_party).
_NUMBERED = re.compile(r"([1-9][0-9]{0,3})_(?!\d+(?:[-_. ]|$))(.+)")
_CAMERA = re.compile(r"\d{3}_(FUJI|PANA|CANON|NIKON|SONY|OLYMP|RICOH|GOPRO|APPLE)")
_PICTURE_SIDES = (256, 384, 480, 512, 576, 640, 720, 768, 832, 896, 960)
# A number followed by a unit is a size, not repeats. In "10_px woman", px is a trigger word.
_MEASURE = re.compile(
    r"(px|pixels?|dpi|ppi|fps|mm|cm|mp|[kmg]b|bit|iso|percent|degrees|p|k|sec|seconds|minutes)"
    r"([-_.].*)?|(x|by)[-_ ]?\d+.*|(years?|months?|weeks?|days?)([-_ ](old|ago|later).*)?",
    re.IGNORECASE,
)
_MONTH = re.compile(
    r"(jan(uary?|vier)?|feb(ruary?)?|mar(ch|s|zo)?|apr(il)?|ma[iy]|mayo|jun[ei]?|jul[yi]?"
    r"|aug(ust)?|sep(t(ember|embre)?)?|o[ck]t(ober|obre|ubre)?|nov(ember|embre)?|de[cz](ember)?"
    r"|märz|février|avril|juin|juillet|août|décembre|enero|febrero|abril|junio|julio|agosto"
    r"|(sept|nov|dic)iembre)([-_. ,]*\d.*|[-_].*| (?P<rest>.*))?",
    re.IGNORECASE,
)
# Months that are also first names. Followed by a class word ("10_april woman"), they are names.
_FIRST_NAMES = ("jan", "april", "avril", "abril", "may", "mai", "june", "julio", "august", "mars")


def repeats_and_subject(folders: Sequence[str]) -> tuple[int, str]:
    """Parse the innermost folder name like 10_name. With none, return (1, "")."""
    for folder in reversed(folders):
        if (match := _numbered(folder)) and not is_date_or_size(folder):
            return int(match[1]), valid_unicode(match[2]).strip()
    return 1, ""


def is_date_or_size(folder: str) -> bool:
    """Tell whether the name has the form of 10_name, but its number means something else."""
    if not (match := _numbered(folder)):
        return False
    number, words = int(match[1]), match[2].strip()
    if number <= 31 and (month := _MONTH.fullmatch(words)):
        return not (month["rest"] and month[1].lower() in _FIRST_NAMES)
    return number in _PICTURE_SIDES or bool(_MEASURE.fullmatch(words))


def _numbered(folder: str) -> re.Match[str] | None:
    match = None if _CAMERA.fullmatch(folder) else _NUMBERED.fullmatch(folder)
    return match if match and int(match[1]) <= MAX_FOLDER_REPEATS else None
