"""Decodes users' text files, and formats counts and lists for messages."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MAX_LISTED = 5


class DecodedText(NamedTuple):
    text: str
    # None where the bytes leave no doubt: ASCII, UTF-8, or a byte order mark.
    guessed_encoding: str | None


def decode_text(data: bytes) -> DecodedText:
    """Decode a text file, whatever program and region saved it. Raises UnicodeError if binary."""
    # The start scripts use this module before any library is installed.
    import chardet

    encoding = chardet.detect(
        # chardet mistakes DOS's end-of-file byte and ANSI escapes for signs of a binary file.
        data.translate(bytes.maketrans(b"\x1a\x1b", b"  ")),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(data) + 1,
        compat_names=False,
    )["encoding"]
    if encoding is None:
        raise UnicodeError("it is not text")
    is_certain = encoding in ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
    return DecodedText(data.decode(encoding), None if is_certain else encoding)


def nfc(text: str) -> str:
    """Join accents to their letters. macOS and the Vietnamese code page store them apart."""
    return unicodedata.normalize("NFC", text)


def valid_unicode(text: str) -> str:
    """Replace lone surrogates, as in an undecodable file name or half of an escaped emoji."""
    return text.encode(errors="replace").decode()


def counted(count: int, noun: str) -> str:
    """Format a count, as in "1 picture" and "1,200 pictures"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def numbered(name: str) -> Iterator[str]:
    """Yield NAME, NAME-2, NAME-3 and so on, to take the first that is free."""
    yield name
    yield from (f"{name}-{number}" for number in itertools.count(2))


def listed(names: Sequence[str]) -> str:
    """Format a list of any length, as in "a, b, c, d, e and 95 more"."""
    rest = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
