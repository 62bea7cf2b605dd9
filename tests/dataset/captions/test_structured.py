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


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("lines", ["join", "first", "random"])
def test_json_is_not_cut_into_tags_lines_or_wildcards(lines, indent):
    written = json.dumps({SUMMARY: "A {red|grey} fox, asleep, in snow."} | LAYOUT, indent=indent)
    folder = DataFolder(path="pictures", wildcards=True, tag_separator=",", tag_joiner=";")
    data = DataSettings(trigger="ohwx", shuffle_tags=True, caption_lines=lines)
    variants = caption_variants(Caption(lines_of(written)), folder, data)
    assert [json.loads(as_structured(text)) for text in variants] == [
        {SUMMARY: f"ohwx, A {colour} fox, asleep, in snow."} | LAYOUT for colour in ("red", "grey")
    ]


def test_lines_that_are_each_json_can_still_be_drawn():
    lines = tuple(json.dumps({SUMMARY: text}) for text in ("A fox.", "A vixen."))
    assert Caption(lines).choices("random") == lines
