"""The samples fill their view."""

import math

import pytest

from impasto.gui.state.sample_layout import SampleLayout


def layout(steps, columns):
    gaps = {"tile_gap": 4, "strip_gap": 16, "label_height": 30}
    return SampleLayout(width=850, height=460, steps=steps, columns=columns, shape=1, **gaps)


def used_width(across, side, columns):
    return across * (columns * (side + 4) + 12) - 16


@pytest.mark.parametrize("columns", [1, 2, 3, 4, 6])
def test_large_tiles_fill_the_width(columns):
    assert 820 < used_width(*layout(11, columns).large(80), columns) <= 850


@pytest.mark.parametrize(("steps", "columns"), [(1, 1), (11, 3), (21, 4), (40, 2)])
def test_the_overview_holds_every_step(steps, columns):
    across, side = layout(steps, columns).overview(44)
    assert used_width(across, side, columns) <= 850
    assert math.ceil(steps / across) * (side + 30) <= 460


@pytest.mark.parametrize("columns", [1, 2, 4, 12])
def test_each_zoom_changes_the_size_and_full_rows_fill_the_width(columns):
    view, widths = layout(40, columns), [44]
    while widths[-1] < 1024:
        across, width = view.sized(view.zoomed(widths[-1], 1.25, 44, 1024))
        assert width > widths[-1]
        assert used_width(across, width, columns) > 820
        assert view.sized(view.zoomed(width, 0.8, 44, 1024))[1] < width or len(widths) == 1
        widths.append(width)
