"""Recognises the files that were renamed after they were cropped or cut."""

from collections.abc import Mapping, Sequence

from impasto.dataset.folders.walk import stem_of
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.parts import Part, short_digest


def new_names(
    listed: Mapping[str, Sequence[Part]], digests: Mapping[str, str | None]
) -> dict[str, str]:
    """Map each renamed file of `listed` to its name among `digests`, which has all that are there.

    A file is known by its content, or by its stem if it was converted. A deleted file has no new
    name, and nor has a retouched one.
    """
    by_content = {short_digest(digest): name for name, digest in digests.items() if digest}
    by_stem = {(stem_of(name), is_clip(name)): name for name in digests}
    found = {}
    for name, (first, *_) in listed.items():
        now = by_content.get(first.source_digest)
        if name not in digests:
            now = now or by_stem.get((stem_of(name), is_clip(name)))
        elif short_digest(digests[name]) in ("", first.source_digest):
            continue
        if now:
            found[name] = now
    return found
