"""Decodes text as its owner typed it, whatever program and region saved it."""

import codecs

import chardet

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_PAGES = (*(f"cp{n}" for n in (*range(1250, 1259), 874, 932, 949, 950)), "gb18030")


def decode_text(data: bytes) -> tuple[str, str | None]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding), None
    try:
        return data.decode("utf-8-sig"), None
    except UnicodeDecodeError:
        guess = chardet.detect(data, include_encodings=_PAGES)["encoding"] or "ascii"
        return data.decode(guess), guess
