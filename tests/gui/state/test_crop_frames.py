import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from impasto.dataset.editing.save_parts import Draft, save_parts
from impasto.dataset.media.parts import Crop, turned_box, turned_size
from impasto.gui.state.crop_frames import Grip, grip_at, resized
from impasto.gui.state.part_drafts import PartDrafts
from tests.support.scans import photo, scanned

SIZE, BOX = (600, 400), (100, 50, 300, 250)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_frame_on_a_turned_picture_holds_what_is_trained(degrees):
    picture = photo("coffee.png")
    shown = turned_box(BOX, SIZE, degrees)
    framed = picture.rotate(-degrees, expand=True).crop(shown)
    assert (np.asarray(framed) == np.rot90(np.asarray(picture.crop(BOX)), -degrees // 90)).all()
    assert turned_box(shown, turned_size(SIZE, degrees), -degrees) == BOX


def test_edges_and_corners_follow_the_pointer():
    points = (101, 52), (200, 248), (200, 150), (320, 150)
    assert [grip_at(BOX, point, 5) for point in points] == [(-1, -1), (0, 1), (0, 0), None]
    assert resized(BOX, Grip(1, 0), (400, 0), SIZE, ()) == (100, 50, 400, 250)
    assert resized(BOX, Grip(1, 1), (-50, 20), SIZE, ()) == (0, 20, 100, 50)
    assert resized(BOX, Grip(1, 0), (490, 0), SIZE, [(1, 1), (2, 1)]) == (100, 50, 490, 245)


@given(st.tuples(*[st.integers(-1, 1)] * 2).filter(any), st.tuples(*[st.floats(-900, 900)] * 2))
def test_a_snapped_frame_has_its_shape_and_stays_inside(grip, point):
    left, top, right, bottom = resized(BOX, Grip(*grip), point, SIZE, [(3, 2)])
    assert 0 <= left <= right <= SIZE[0]
    assert 0 <= top <= bottom <= SIZE[1]
    assert right - left == pytest.approx(1.5 * (bottom - top), abs=1.3)


def test_the_crops_of_a_replaced_picture_are_mended_by_saving(tmp_path):
    photo("coffee.png").save(file := tmp_path / "a.png")
    save_parts([(scanned(tmp_path).items[0], [Draft(Crop(BOX, SIZE), "a cup")])], "Crop")
    photo("coffee.png").resize((1200, 800)).save(file)
    drafts = PartDrafts.load(scanned(tmp_path).items[0])
    drafts.begin_step()
    drafts.remove()
    drafts.undo()
    assert (drafts.were_refitted, drafts.caption(0)) == (True, "a cup")
    drafts.save()
    (item,) = scanned(tmp_path).usable
    assert (item.part.box, item.caption.text) == ((200, 100, 600, 500), "a cup")
