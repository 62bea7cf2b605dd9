import json

import pytest

from impasto.dataset.captions.structured import as_structured
from impasto.dataset.captions.text import Caption, lines_of
from impasto.dataset.captions.variants import caption_variants
from impasto.settings.data import DataFolder, DataSettings

SUMMARY = "high_level_description"
LAYOUT = {
    "compositional_deconstruction": {"elements": [{"bbox": [0, 5, 900, 100], "text": "Café"}]}
}


def trained(written, trigger, **options):
    folder, data = DataFolder(path="pictures", **options), DataSettings(trigger=trigger)
    (text,) = caption_variants(Caption(lines_of(written)), folder, data)
    return as_structured(text)


@pytest.mark.parametrize(
    ("summary", "options", "expected"),
    [
        ("A fox.", {}, "ohwx, A fox."),
        ("A fox.", {"trigger_insertion": "word"}, "ohwx A fox."),
        ("A fox.", {"caption_suffix": "In oils."}, "ohwx, A fox. In oils."),
        ("A [trigger] fox.", {}, "A ohwx fox."),
        ("An ohwx fox.", {}, "An ohwx fox."),
        (None, {}, "ohwx"),
    ],
)
def test_the_trigger_word_goes_inside_and_the_json_is_compact(summary, options, expected):
    written = json.dumps(({SUMMARY: summary} if summary else {}) | LAYOUT, indent=2)
    compact = json.dumps({SUMMARY: expected} | LAYOUT, ensure_ascii=False, separators=(",", ":"))
    assert trained(written, "ohwx", **options) == compact


@pytest.mark.parametrize(
    "text", ['a "fox" \\', "a {} fox", '{"cut": "off', '{"a": "\\ud800"}', f'{{"{SUMMARY}": 1}}']
)
def test_anything_else_is_kept_whole_as_the_summary(text):
    assert json.loads(as_structured(text))[SUMMARY] == text


def test_an_empty_caption_stays_empty():
    assert as_structured("") == ""
