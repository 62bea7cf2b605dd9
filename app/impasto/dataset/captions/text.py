"""Reads caption files, and finds the trigger word and the tags in a caption."""

import re
import stat
from dataclasses import dataclass
from pathlib import Path

from impasto.dataset.captions.structured import is_structured
from impasto.settings.data import CaptionLines, DataFolder, DataSettings
from impasto_system.errors import ImpastoError, Refused
from impasto_system.text import DecodedText, decode_text, nfc, valid_unicode

MAX_CAPTION_BYTES = 256 * 1024
TRIGGER_PLACEHOLDER = "[trigger]"
# A comma between digits, as in "1,000 birds", is part of its tag.
TAG_SEPARATOR = r"(?<!\d),|,(?!\d{3}\b)|[\uff0c\u3001]"

# NUL padding, the Ctrl+Z and BOM left by joining files, and ANSI colour codes.
_NOT_TYPED = re.compile(r"[\0\x1a\ufeff]|\x1b\[[0-9;?]*[a-zA-Z]")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1b]")


class UnusableCaption(ImpastoError):
    """A caption file that cannot be read. `problem` follows the file's name in a sentence."""

    def __init__(self, path: Path, problem: str, advice: str) -> None:
        super().__init__(f"The caption {path} {problem}.", advice)
        self.problem = problem


@dataclass(frozen=True, slots=True)
class Caption:
    lines: tuple[str, ...] = ()  # Stripped, and none empty.
    guessed_encoding: str | None = None

    @property
    def text(self) -> str:
        return " ".join(self.lines)

    @property
    def as_written(self) -> str:
        """The text with its line breaks, for editing."""
        return "\n".join(self.lines)

    @property
    def has_several_lines(self) -> bool:
        """Whether there are lines to choose from. Those of a JSON caption are only its layout."""
        return len(self.lines) > 1 and not is_structured(self.text)

    def choices(self, mode: CaptionLines) -> tuple[str, ...]:
        """Return the texts that may be trained under `data.caption_lines`."""
        if mode == "join" or not self.has_several_lines:
            return (self.text,)
        return self.lines[:1] if mode == "first" else self.lines


def read_caption(path: Path) -> Caption:
    text, guess = read_text(path, MAX_CAPTION_BYTES, "Shorten it.")
    return Caption(lines_of(text), guess)


def read_text(path: Path, max_bytes: int, if_too_large: str) -> DecodedText:
    """Read and clean a caption file or a table of captions. Raises UnusableCaption."""
    save_again = "Save it again as plain text in UTF-8."
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnusableCaption(path, "is not an ordinary file", "Remove it.")
        if status.st_size > max_bytes:
            limit = (
                f"{max_bytes // 2**20} MiB" if max_bytes >= 2**20 else f"{max_bytes // 1024} KiB"
            )
            raise UnusableCaption(path, f"is over the limit of {limit}", if_too_large)
        # Windows' `copy` command appends Ctrl+Z when it joins files.
        text, guess = decode_text(path.read_bytes().removesuffix(b"\x1a"))
        if text.startswith("{\\rtf"):
            raise UnusableCaption(path, "is rich text (RTF)", save_again)
        return DecodedText(as_typed(text), guess)
    except OSError as error:
        problem = f"cannot be opened ({error.strerror or error})"
        raise UnusableCaption(path, problem, "Check that you may read it.") from error
    except UnicodeError as error:
        raise UnusableCaption(path, "is damaged or is not text", save_again) from error


def as_typed(text: str) -> str:
    """Strip BOMs, padding and ANSI codes. Raises UnicodeError for other control characters."""
    text = _NOT_TYPED.sub("", text)
    if _CONTROL.search(text):
        raise UnicodeError("it holds control characters")
    return nfc(valid_unicode(text))


def lines_of(text: str) -> tuple[str, ...]:
    lines = (line.strip() for line in text.replace("\N{NO-BREAK SPACE}", " ").splitlines())
    return tuple(line for line in lines if line)


def file_content(text: str) -> bytes:
    return f"{text}\n".encode(errors="replace")


def require_length(text: str, what: str) -> None:
    """Refuse a caption too long for `read_caption`. `what` names it in the error."""
    if len(file_content(text)) > MAX_CAPTION_BYTES:
        raise Refused(f"{what} is over {MAX_CAPTION_BYTES // 1024} KiB.", "Shorten it.")


def trigger_for(own: str | None, data: DataSettings) -> str:
    """Return a folder's `own` trigger word, or `data.trigger` if `own` is None."""
    return nfc(" ".join((data.trigger if own is None else own).split())).strip(", ")


def folder_trigger(folder: DataFolder, data: DataSettings) -> str:
    return "" if folder.regularisation else trigger_for(folder.trigger, data)


def has_trigger(text: str, trigger: str) -> bool:
    return TRIGGER_PLACEHOLDER in text or bool(whole_word(trigger).search(text))


def with_trigger(text: str, trigger: str) -> str:
    """Put the trigger word in place of [trigger], or first in a text that lacks it."""
    if TRIGGER_PLACEHOLDER in text:
        text = text.replace(TRIGGER_PLACEHOLDER, trigger)
        return text if trigger else ", ".join(split_tags(" ".join(text.split())))
    if not trigger or whole_word(trigger).search(text):
        return text
    return f"{trigger}, {text}" if text else trigger


def with_subject(text: str, trigger: str, subject: str) -> str:
    """Put `subject`, which may be empty, in place of the text's trigger word."""
    return with_trigger(whole_word(trigger).sub(TRIGGER_PLACEHOLDER, text), subject)


def whole_word(trigger: str) -> re.Pattern[str]:
    # Chinese, Japanese and Thai have no spaces, so only letters of other scripts extend a word.
    letter = r"[^\W\u0e00-\u0e7f\u3040-\u9fff]"
    return re.compile(rf"(?<!{letter}){re.escape(trigger)}(?!{letter})", re.IGNORECASE)


def split_tags(text: str, separator: str = TAG_SEPARATOR) -> list[str]:
    return [tag for part in re.split(separator, text) if (tag := part.strip())]
