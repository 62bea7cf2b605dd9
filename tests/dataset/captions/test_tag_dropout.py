import json

import pytest

from impasto.dataset.captions.text import Caption
from impasto.dataset.captions.variants import caption_variants
from impasto.settings.data import DataFolder, DataSettings

TAGS = [f"tag{number}" for number in range(12)]


def variants(*lines, folder=None, **data):
    options = DataFolder(path="pictures", **folder or {})
    return caption_variants(Caption(lines), options, DataSettings(**data).for_folder(options))


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5, 0.9])
@pytest.mark.parametrize(("ending", "shuffles"), [("", False), (" {a|b|c|d}", True)])
def test_the_share_of_tags_that_training_lacks_is_the_rate(rate, ending, shuffles):
    options = {"tag_dropout": rate, "shuffle_tags": shuffles, "folder": {"wildcards": True}}
    captions = (f"{', '.join(TAGS)}, picture {number}{ending}" for number in range(150))
    drawn = [text.split(", ") for each in captions for text in variants(each, **options)]
    lacking = [tag not in tags for tags in drawn for tag in TAGS]
    assert sum(lacking) / len(lacking) == pytest.approx(rate, abs=0.008)
    assert drawn[0][:-1] == TAGS
    places = ([TAGS.index(tag) for tag in tags if tag in TAGS] for tags in drawn)
    assert all(each == sorted(each) for each in places) != shuffles


@pytest.mark.parametrize(
    ("caption", "options", "least"),
    [
        ("a, b, c", {"trigger": "ohwx"}, "ohwx"),
        ("a, an OHWX, red coat, c", {"trigger": "ohwx, red coat"}, "an OHWX, red coat"),
        ("a, ohwx, c", {"folder": {"trigger": "ohwx", "trigger_insertion": "off"}}, "ohwx"),
        ("a, b, c, d", {"keep_tags": 2}, "a, b"),
        ("a ||| b, c ||| d", {"folder": {"keep_tags_separator": "|||"}}, "a, d"),
        ("a; b; c", {"keep_tags": 1, "folder": {"tag_separator": ";"}}, "a"),
    ],
)
def test_the_trigger_and_the_kept_tags_are_never_dropped(caption, options, least):
    assert min(variants(caption, tag_dropout=0.9, **options), key=len) == least


def test_a_folder_has_its_own_rate_and_json_stays_whole():
    assert variants("a, b", tag_dropout=0.5, folder={"tag_dropout": 0}) == ("a, b",)
    assert "" in variants("a, b", folder={"tag_dropout": 0.9})
    structured = json.dumps({"high_level_description": "a fox, red", "style": "ink"})
    assert set(variants(structured, tag_dropout=0.9)) == {structured}
