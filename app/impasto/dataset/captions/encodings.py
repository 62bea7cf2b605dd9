"""Decodes text as its owner typed it, whatever program and region saved it.

A caption is too short for a detector's statistics alone: one accent in a line of English tags
is all that there may be to go on. So readings that no language would spell are ruled out
first, and the detector chooses among the rest. The system's locale has no say.
"""
# ruff: noqa: RUF001

import codecs
import contextlib
import functools
import re
import unicodedata

import chardet

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BINARY = re.compile(r"[\x00-\x08\x0e-\x19\x1b]")
# Padding, the marks that joining files leaves, and the colour codes of a redirected program.
_NOT_TYPED = re.compile(r"[\0\x1a\ufeff]|\x1b\[[0-9;?]*[a-zA-Z]")
_SAMPLE_LENGTH = 2000

# The code pages of Windows. For the Latin ones, what each of their languages adds to a-z.
_ALPHABETS = {
    "cp1252": "äöüßé àâæçèéêëîïôœùûü áéíñóúüªº áàâãçéêíóôõúªº àèéìòóù åäöéšž åæøé "
    "àçèéíïòóúü áéëèïóöü áæðéíóöúýþ",
    "cp1250": "ąćęłńóśźż áčďéěíňóřšťúůýž áäčďéíĺľňóôŕšťúýž áéíóöőúüű čćđšž ăâîşţ",
    "cp1254": "âçğıîöşûüİ",
    "cp1257": "ąčęėįšūųž āčēģīķļņšūž äõöšüž",
    "cp1258": "àáâăèéêíóôơùúưđ\u0300\u0301\u0303\u0309\u0323",
}
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874")
# Each East Asian standard keeps its everyday characters together: their first and last codes.
_EVERYDAY = {
    "gb18030": (0xB0A1, 0xD7FE),
    "cp932": (0x889F, 0x9872),
    "cp949": (0xB0A1, 0xC8FE),
    "cp950": (0xA440, 0xC67E),
}
_PAGES = (*_ALPHABETS, *_OTHER_SCRIPTS, *_EVERYDAY)
# Most captions are English, and its borrowed words and curly quotes are in this page.
_HEAD_START = {"cp1252": 1.2}

# These three match a text's shape, which `_shape` explains.
_MISPLACED = re.compile(r"[aAxX]\$|\$[aAxX$]|[ax]X|xA|XXx|\)[aAxX]|!")
_ONLY_ACCENTS = re.compile(r"[xX]{4}|(?<![aAxX])[xX]{3}(?![aAxX])")
_MIXED_SCRIPTS = re.compile(r"[aA](?=[xX])|[xX](?=[aA])|^(?!.*[xX]{2}).*[xX]")

_MISSPELT = re.compile(
    r"[\u05da\u05dd\u05df\u05e3\u05e5ς]\w|[\u05db\u05de\u05e0\u05e6σ]\b"  # Final forms of letters.
    r"|[\u05b0-\u05c7]|\b[ъыь]|[бвгджзклмнпрстфхцчшщ]й"  # Hebrew points; Cyrillic out of place.
    r"|(?<![\u0e01-\u0e3a\u0e47-\u0e4e])[\u0e31\u0e34-\u0e3a\u0e47-\u0e4e]"  # Thai mark on nothing.
    r"|[\u0e40-\u0e44](?![\u0e01-\u0e2e])"  # Thai leading vowel that leads nothing.
    r"|[\u0e30-\u0e39]{2}|[\u0e03\u0e05\u0e26\u0e3a]"  # Thai vowels doubled; disused letters.
)
# Read as East Asian, an accent swallows the next letter and leaves one sign stuck to a word.
_STRAY_SIGN = re.compile(
    r"(?<=[a-zA-Z])[\u3400-\ud7ff](?![^\0-\x7f])|(?<![^\0-\x7f])[\u3400-\u9fff](?=[a-z])"
)
_WIDE_PUNCTUATION = re.compile(r"[\xb7\u2010-\u2027\u3000-\u3011\u301c\u30fb\u30fc\uff01-\uff5e]")


def decode_text(data: bytes) -> tuple[str, str | None]:
    """The text, and the encoding if that had to be guessed. UnicodeError if it is not text."""
    text, guess = _decode(data)
    return as_typed(text), guess


def as_typed(text: str) -> str:
    """Without what programs leave in text. UnicodeError if it is not text."""
    text = _NOT_TYPED.sub("", text)
    if _BINARY.search(text):
        raise UnicodeError("it holds control characters")
    # macOS and the Vietnamese code page store accents apart from their letters.
    return unicodedata.normalize("NFC", text)


def _decode(data: bytes) -> tuple[str, str | None]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding), None
    # In UTF-16 and UTF-32, the letters of a word do not lie byte by byte.
    if _BINARY.search(data.rstrip(b"\0").decode("latin-1")) and not re.search(b"[a-z ,]{6}", data):
        return _guess_wide(data)
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode(), None
    mended = data.decode(errors="replace")
    if len(re.findall(r"[^\0-\x7f\ufffd]", mended)) >= 5 * mended.count("\ufffd"):
        raise UnicodeError("it is UTF-8 with a few broken characters")
    return _guess_code_page(data)


def _guess_wide(data: bytes) -> tuple[str, str]:
    """UTF-16 or UTF-32 with no mark. Read the right way round, its spaces and commas show."""
    readings = _readings(data, ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"))
    plain = {name: len(re.findall(r"[ -~\r\n]", text)) for name, text in readings.items()}
    best = max(plain, key=plain.__getitem__, default=None)
    if best is None or plain[best] <= len(readings[best]) / 20:
        raise UnicodeError("it holds control characters")
    return readings[best], best


def _guess_code_page(data: bytes) -> tuple[str, str]:
    readings = _readings(data, _PAGES)
    oddness = {page: _oddness(text, page) for page, text in readings.items()}
    likely = [page for page in readings if oddness[page] == min(oddness.values())]
    agreed = len({readings[page] for page in likely}) == 1
    page = likely[0] if agreed else _detect(data, likely)
    return readings[page], page


def _detect(data: bytes, pages: list[str]) -> str:
    # Plain English tags say nothing about the page, and would drown the few that do.
    telling = b",".join(tag for tag in data.split(b",") if not tag.isascii())
    results = chardet.detect_all(
        telling,
        ignore_threshold=True,
        include_encodings=pages,
        no_match_encoding=pages[0],
        compat_names=False,
    )
    confidence = {result["encoding"]: result["confidence"] for result in results}
    return max(pages, key=lambda page: confidence.get(page, 0) * _HEAD_START.get(page, 1))


def _readings(data: bytes, encodings: tuple[str, ...]) -> dict[str, str]:
    readings = {}
    for encoding in encodings:
        with contextlib.suppress(UnicodeDecodeError):
            readings[encoding] = data.decode(encoding)
    return readings


def _oddness(text: str, page: str) -> float:
    """How many things in this reading a person would hardly have typed."""
    words = (word for word in re.split(r"[ ,\r\n]+", text) if not word.isascii())
    sample = " ".join(words)[:_SAMPLE_LENGTH]
    if page in _EVERYDAY:
        rare = sum(not _is_everyday(character, page) for character in sample)
        # Any sentence may need a rare character or two.
        return max(0, rare - len(sample) // 6) + len(_STRAY_SIGN.findall(sample))
    shape = "".join(map(_shape, sample))
    misplaced = len(_MISPLACED.findall(shape))
    if page in _OTHER_SCRIPTS:
        return misplaced + len(_MIXED_SCRIPTS.findall(shape)) + len(_MISSPELT.findall(sample))
    letters = [letter for letter, kind in zip(sample, shape, strict=True) if kind in "xX"]
    foreign = min(
        sum(letter not in alphabet and letter.lower() not in alphabet for letter in letters)
        for alphabet in _ALPHABETS[page].split()
    )
    # Icelandic's own letters are, far more often, Turkish or Baltic ones read wrongly.
    icelandic = page == "cp1252" and any(letter.lower() in "ðþý" for letter in letters)
    return misplaced + foreign + len(_ONLY_ACCENTS.findall(shape)) + icelandic / 2


@functools.cache
def _shape(character: str) -> str:
    """a and A: an ASCII letter. x and X: another letter. $: a sign that touches no letter.

    ): one that only follows letters. !: one that nobody types. A space: anything else.
    """
    category = unicodedata.category(character)
    if character.isascii():
        return ("A" if character.isupper() else "a") if character.isalpha() else " "
    if category[0] == "C" or character in "¤¦¨¬¯¸¶ˆ˜ˇ˘˙˛˝΅΄‰ƒ":
        return "!"
    if category[0] in "LM":
        return "X" if category == "Lu" else "x"
    if character in "”²³®™":
        return ")"
    return " " if character in "’‘´“„«»–—…\xa0·°€¿¡\u05be\u060c\u061b\u061f" else "$"


@functools.cache
def _is_everyday(character: str, page: str) -> bool:
    if character.isascii() or _WIDE_PUNCTUATION.match(character):
        return True
    if page == "cp932" and "\u3041" <= character <= "\u30f6":  # Kana.
        return True
    first, last = _EVERYDAY[page]
    code = character.encode(page, errors="replace")
    is_extension = page in ("gb18030", "cp949") and code[-1] < 0xA1
    return first <= int.from_bytes(code) <= last and not is_extension
