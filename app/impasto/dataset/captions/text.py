"""Reads caption files, and finds the trigger word and the tags in a caption."""

import re
import stat
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from impasto.dataset.captions.encodings import decode_text
from impasto.settings.data import CaptionLines, DataFolder, DataSettings
from impasto_system.errors import ImpastoError

MAX_CAPTION_BYTES = 256 * 1024
TRIGGER_PLACEHOLDER = "[trigger]"
# A comma between digits, as in "1,000 birds", is part of its tag.
TAG_SEPARATOR = r"(?<!\d),|,(?!\d{3}\b)|[\uff0c\u3001]"


class UnusableCaption(ImpastoError):
    """A caption file that cannot be read. `problem` says why, without the folder."""

    def __init__(self, path: Path, problem: str, remedy: str) -> None:
        super().__init__(f"The caption {path} {problem}.", remedy)
        self.problem = f"its caption {path.name} {problem}"


@dataclass(frozen=True, slots=True)
class Caption:
    lines: tuple[str, ...] = ()  # Stripped, and none empty.
    guessed_encoding: str | None = None

    @property
    def text(self) -> str:
        return " ".join(self.lines)

    def choices(self, mode: CaptionLines) -> tuple[str, ...]:
        if mode == "join" or not self.lines:
            return (self.text,)
        return self.lines[:1] if mode == "first" else self.lines


def read_caption(path: Path) -> Caption:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnusableCaption(path, "is not an ordinary file", "Remove it.")
        with path.open("rb") as file:
            data = file.read(MAX_CAPTION_BYTES + 1)
    except OSError as error:
        problem = f"cannot be opened ({error.strerror or error})"
        raise UnusableCaption(path, problem, "Check that you may read it.") from error
    if len(data) > MAX_CAPTION_BYTES:
        problem = f"is over the limit of {MAX_CAPTION_BYTES // 1024} KiB"
        raise UnusableCaption(path, problem, "Shorten it.")
    remedy = "Save it again as plain text in UTF-8."
    if data.startswith(b"{\\rtf"):
        raise UnusableCaption(path, "is rich text (RTF)", remedy)
    try:
        text, guess = decode_text(data)
    except UnicodeError as error:
        raise UnusableCaption(path, "is damaged or is not text", remedy) from error
    return Caption(lines_of(text), guess)


def lines_of(text: str) -> tuple[str, ...]:
    lines = (line.strip() for line in text.replace("\N{NO-BREAK SPACE}", " ").splitlines())
    return tuple(line for line in lines if line)


def file_content(text: str) -> bytes:
    return f"{text}\n".encode(errors="replace")


def trigger_for(own: str | None, data: DataSettings) -> str:
    """The trigger word of a folder, which may have its `own`."""
    typed = data.trigger if own is None else own
    return unicodedata.normalize("NFC", " ".join(typed.split())).strip(", ")


def folder_trigger(folder: DataFolder, data: DataSettings) -> str:
    return "" if folder.regularisation else trigger_for(folder.trigger, data)


def has_trigger(text: str, trigger: str) -> bool:
    return TRIGGER_PLACEHOLDER in text or bool(whole_word(trigger).search(text))


def with_trigger(text: str, trigger: str) -> str:
    if TRIGGER_PLACEHOLDER in text:
        text = text.replace(TRIGGER_PLACEHOLDER, trigger)
        return text if trigger else ", ".join(split_tags(" ".join(text.split())))
    if not trigger or whole_word(trigger).search(text):
        return text
    return f"{trigger}, {text}" if text else trigger


def with_subject(text: str, trigger: str, subject: str) -> str:
    """`text` with `subject`, which may be empty, in place of its trigger word."""
    return with_trigger(whole_word(trigger).sub(TRIGGER_PLACEHOLDER, text), subject)


def whole_word(trigger: str) -> re.Pattern[str]:
    # Chinese, Japanese and Thai have no spaces, so only letters of other scripts extend a word.
    letter = r"[^\W\u0e00-\u0e7f\u3040-\u9fff]"
    return re.compile(rf"(?<!{letter}){re.escape(trigger)}(?!{letter})", re.IGNORECASE)


def split_tags(text: str) -> list[str]:
    return [tag for part in re.split(TAG_SEPARATOR, text) if (tag := part.strip())]
