"""Lists that are given as KEY=VALUE."""

from operator import attrgetter

import pytest

from impasto.settings.overrides import (
    build_settings,
    parse_assignments,
)


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("data.extra_resolutions=[512, 768]", (512, 768)),
        ("data.extra_resolutions=512", (512,)),
        ("adapter.include=['a', 'b']", ("a", "b")),
        ("adapter.include=[0-9]+", ("[0-9]+",)),
        ("adapter.exclude=[]", ()),
    ],
)
def test_lists_can_be_assigned(assignment, value):
    settings = build_settings(parse_assignments([assignment]))
    assert attrgetter(assignment.partition("=")[0])(settings) == value
