"""Tag and text edits of a caption. Each keeps the rest of the caption, spacing included."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import regex as timed_re

from impasto.dataset.captions.text import TAG_SEPARATOR, lines_of, split_tags
from impasto_system.errors import Refused
from impasto_system.text import nfc

# The time limit per caption. A well-behaved regex takes microseconds.
_REGEX_SECONDS = 2
# Completion runs at every key. Captions in sentences have endless "tags", and long ones.
_MOST_SEARCHED, _LONGEST_TAG = 20_000, 60


@dataclass(frozen=True, slots=True)
class Edit:
    label: str  # Shown in the undo history.
    apply: Callable[[str], str]  # Takes and returns a caption, with "\n" between its lines.


def tag_counts(captions: Iterable[str]) -> list[tuple[str, int]]:
    """Count the captions that hold each tag, the commonest first. Case is ignored."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for caption in captions:
        for key, tag in {_key(tag): tag for tag in _tags_in(caption)}.items():
            spellings[key][tag] += 1
    counts = [(each.most_common(1)[0][0], each.total()) for each in spellings.values()]
    return sorted(counts, key=lambda entry: (-entry[1], _key(entry[0])))


def has_tag(caption: str, tag: str) -> bool:
    return _key(nfc(tag)) in map(_key, _tags_in(caption))


def tag_being_typed(before: str, after: str) -> str:
    """Return the tag that ends at the cursor, given its line's text on both sides, or ""."""
    is_at_end = not re.split(TAG_SEPARATOR, after, maxsplit=1)[0].strip()
    return re.split(TAG_SEPARATOR, before)[-1].lstrip() if is_at_end else ""


def completions(
    typed: str, caption: str, tags: Iterable[tuple[str, int]], most: int
) -> list[tuple[str, int]]:
    """List the `tags` that the caption lacks, and that have a word that begins with `typed`.

    Those that begin with it come first. Spaces and underscores count as the same.
    """
    wanted = typed.casefold().replace("_", " ")
    present = set(map(_key, _tags_in(caption)))
    if len(wanted) < 2 or not any(map(str.isalnum, wanted)):
        return []
    found: list[tuple[bool, int, str, int]] = []
    for tag, count in itertools.islice(tags, _MOST_SEARCHED):
        place = f" {tag}".casefold().replace("_", " ").find(f" {wanted}")
        if place >= 0 and len(tag) <= _LONGEST_TAG and _key(tag) not in present:
            present.add(_key(tag))
            found.append((place > 0, len(found), tag, count))
    return [(tag, count) for _, _, tag, count in sorted(found)[:most]]


def add_tag(tag: str, *, first: bool = False) -> Edit:
    """Add a tag, or several comma-separated. A tag that is already there keeps its place."""
    tags = _typed_tags(tag)

    def apply(caption: str) -> str:
        added = ", ".join(each for each in tags if not has_tag(caption, each))
        if not added or not caption:
            return added or caption
        return f"{added}, {caption.lstrip(', ')}" if first else f"{caption.rstrip(', ')}, {added}"

    return Edit(f'Add "{", ".join(tags)}"', apply)


def remove_tag(tag: str) -> Edit:
    """Remove a tag, or several comma-separated."""
    tags = _typed_tags(tag)
    keys = set(map(_key, tags))

    def apply(caption: str) -> str:
        return _with_tags(caption, lambda each: None if _key(each) in keys else each)

    return Edit(f'Remove "{", ".join(tags)}"', apply)


def fill_in(text: str) -> Edit:
    """Give `text` to the pictures that have no caption."""
    return Edit("Copy a caption", lambda caption: caption or text)


def rename_tag(old: str, new: str) -> Edit:
    """Rename a tag. In a caption that already has the new one, only remove the old."""
    (old, *more), new_tags = _typed_tags(old), _typed_tags(new)
    if more:
        raise Refused("Only one tag can be renamed at a time.", "Give it without a comma.")

    def rename(line: str) -> str:
        present = set(map(_key, split_tags(line))) - {_key(old)}
        wanted = iter([", ".join(tag for tag in new_tags if _key(tag) not in present) or None])
        return _with_tags(line, lambda tag: next(wanted, None) if _key(tag) == _key(old) else tag)

    label = f'Rename "{old}" to "{", ".join(new_tags)}"'
    return Edit(label, lambda caption: "\n".join(map(rename, lines_of(caption))))


def replace_text(
    old: str, new: str, *, ignore_case: bool = False, whole_words: bool = False, regex: bool = False
) -> Edit:
    old, new = nfc(old), nfc(new)
    if not old:
        raise Refused("There is no text to find.", "Give the text that is to be replaced.")
    flags = re.MULTILINE | (re.IGNORECASE if ignore_case else 0)
    expression = old if regex else re.escape(old)
    template = new if regex else new.replace("\\", r"\\")
    expression = rf"(?<!\w)(?:{expression})(?!\w)" if whole_words else expression
    try:
        # `re` checks the replacement without a match, and only `regex` can be given a time limit.
        re.compile(expression, flags).sub(template, "")
        pattern = timed_re.compile(expression, flags)
    except (re.error, timed_re.error, IndexError) as error:
        cause = f"That is not a valid regular expression and replacement: {error}."
        raise Refused(cause, "Mend it, or search for plain text.") from error

    def apply(caption: str) -> str:
        try:
            return pattern.sub(template, caption, timeout=_REGEX_SECONDS)
        except TimeoutError:
            raise Refused(
                f'That regular expression takes too long on the caption "{caption[:80]}".',
                r"Take out any repeat within a repeat: write [\w ]+ in place of (\w+ ?)+.",
            ) from None

    return Edit(f'Replace "{old}" with "{new}"', apply)


def _with_tags(caption: str, change: Callable[[str], str | None]) -> str:
    """Put each tag through `change`, which removes one by returning None."""
    lines = []
    for line in lines_of(caption):
        parts = re.split(f"({TAG_SEPARATOR})", line)
        kept: list[str] = []
        for separator, part in zip(["", *parts[1::2]], parts[::2], strict=True):
            tag = part.strip()
            if (changed := change(tag) if tag else tag) is not None:
                kept += [separator if kept else "", part.replace(tag, changed, 1)]
        lines.append("".join(kept))
    return "\n".join(lines_of("\n".join(lines)))


def _tags_in(caption: str) -> list[str]:
    return [tag for line in caption.splitlines() for tag in split_tags(line)]


def _typed_tags(text: str) -> list[str]:
    tags = {_key(tag): " ".join(tag.split()) for tag in _tags_in(nfc(text))}
    if not tags:
        raise Refused("The tag is empty.", "Give a word or a phrase.")
    return list(tags.values())


def _key(tag: str) -> str:
    return " ".join(tag.casefold().split())
