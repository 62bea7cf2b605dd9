import pytest

from impasto.dataset.editing.tags import completions, tag_being_typed

TAGS = [("long_hair", 9), ("Hair bow", 5), ("chair", 4), ("hat", 2), ("hair " * 20, 1), ("hat", 1)]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("ha", "", ["Hair bow", "hat", "long_hair"]),
        ("HAT,  ha", " , sky", ["Hair bow", "long_hair"]),
        ("猫\uff0clong h", "", ["long_hair"]),
        ("ha", "t", []),
        ("h", "", []),
        ("hat", "", []),
    ],
)
def test_tags_complete_by_the_start_of_a_word(before, after, expected):
    found = completions(tag_being_typed(before, after), before + after, TAGS, 6)
    assert [tag for tag, _ in found] == expected
