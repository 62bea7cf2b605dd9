"""Ideogram 4's JSON captions."""

import json
from typing import Any

_SUMMARY, _LAYOUT = "high_level_description", "compositional_deconstruction"


def is_structured(text: str) -> bool:
    """Tell whether a caption holds one JSON object in Ideogram's schema, which is never split."""
    return (_SUMMARY in text or _LAYOUT in text) and _object_in(text) is not None


def as_structured(text: str) -> str:
    """Return a caption as compact JSON, the form that Ideogram 4 was trained on.

    Words around a JSON object, such as the trigger word or a folder's suffix, go into its summary.
    Plain text becomes the summary and the only element. An empty caption stays empty.
    """
    if not text:
        return text
    plain = {
        _SUMMARY: text,
        _LAYOUT: {"background": "", "elements": [{"type": "obj", "desc": text}]},
    }
    return json.dumps(_object_in(text) or plain, ensure_ascii=False, separators=(",", ":"))


def _object_in(text: str) -> dict[str, Any] | None:
    start, end = text.find("{"), text.rfind("}") + 1
    try:
        found: dict[str, Any] = json.loads(text[start:end])
        # An escape may spell half of a surrogate pair, which no tokenizer takes.
        json.dumps(found, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    if not found or not isinstance(summary := found.get(_SUMMARY, ""), str):
        return None
    before, after = text[:start], text[end:]
    if not (before or after):
        return found
    # The summary comes first, as the publisher's order of keys requires.
    return {_SUMMARY: ""} | found | {_SUMMARY: f"{before}{summary}{after}".strip(", ")}
