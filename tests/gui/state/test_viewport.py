import pytest

from impasto.gui.state.viewport import Viewport


def test_zoom_holds_the_point_under_the_pointer_and_pan_ends_at_the_edges():
    view = Viewport((2000, 1000), (500, 500))
    assert view.visible() == ((0, 0, 2000, 1000), (500, 250))
    view.zoom_by(4, 125, 250)
    assert view.place_at(125, 250) == pytest.approx((0.25, 0.5))
    view.pan(5000, -5000)
    assert view.visible() == ((0, 500, 500, 1000), (500, 500))
    view.zoom_by(0, 0, 0)
    assert view.visible() == ((0, 0, 2000, 1000), (500, 250))
