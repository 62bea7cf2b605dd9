"""The editor for a picture's crops."""

import tkinter as tk
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, cast

from PIL import Image, ImageTk

from impasto.dataset.editing.journal import require_writable
from impasto.dataset.folders.fitting import MIN_SIDE
from impasto.dataset.folders.walk import PARTS_FILE
from impasto.dataset.media.headers import Box
from impasto.dataset.media.parts import Crop, Rotation, only_turn, turn_of, turned_box, turned_size
from impasto.dataset.media.pictures import Size, decode
from impasto.gui.pages.data.part_editor import PartEditor
from impasto.gui.state import crop_frames
from impasto.gui.state.crop_frames import INSIDE, LOWER_RIGHT, Grip, Point
from impasto.gui.state.gallery import Entry
from impasto.gui.state.part_drafts import PartDrafts
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Command, Tabs
from impasto.gui.widgets.drawing import Drawing
from impasto.gui.widgets.layout import at_left, at_right, stack
from impasto.gui.widgets.pictures import resized

Shape = Literal["buckets", "square", "free"]
_SHAPES: dict[Shape, str] = {"buckets": "Snap to buckets", "square": "Square", "free": "Free"}
_ARROWS = {"<Left>": (-1, 0), "<Right>": (1, 0), "<Up>": (0, -1), "<Down>": (0, 1)}
_WHILE_EMPTY = "Drag a frame over the picture."


class Loaded(NamedTuple):
    drafts: PartDrafts
    room: Size
    # The picture at each rotation, fitted to the room.
    views: dict[int, Image.Image]


def load(entry: Entry, room: Size) -> Loaded:
    """Read the picture and its crops. This is too slow to call on the Tk thread."""
    require_writable(entry.file.with_name(PARTS_FILE))
    picture, size = decode(entry.file, (min(room),) * 2)
    inner = room[0] - look.l, room[1] - look.l
    views = {
        turn: resized(picture.rotate(-turn, expand=True), inner, cover=False)
        for turn in (0, 90, 180, 270)
    }
    return Loaded(PartDrafts.load(replace(entry, source_size=size)), room, views)


class _Drag(NamedTuple):
    grip: Grip
    start: Point
    box: Box  # As it was at the start.
    is_new: bool


class Frames(Drawing):
    """The picture with its crops' frames. Boxes and points are in pixels of the turned picture."""

    def __init__(self, parent: tk.Misc, loaded: Loaded, editor: PartEditor) -> None:
        super().__init__(parent, loaded.room[1])
        self._drafts, self._views, self._editor = loaded.drafts, loaded.views, editor
        assert self._drafts.source.source_size
        self._source_size = self._drafts.source.source_size
        self.shapes: Sequence[Size] = ()
        self._drag: _Drag | None = None
        # Whether the user asked for a crop of the whole picture. Rotating alone makes one too.
        self.keeps_whole = False
        self.canvas.configure(width=loaded.room[0], takefocus=True)
        self.canvas.bind("<B1-Motion>", self._dragged)
        self.canvas.bind("<ButtonRelease-1>", self._released)
        self.canvas.bind("<Motion>", self._hovered)

    @property
    def turn(self) -> Rotation:
        """The picture is shown as the current crop is turned."""
        return turn_of(self._drafts.part)

    @property
    def size_shown(self) -> Size:
        return turned_size(self._source_size, self.turn)

    def add_whole(self) -> None:
        self._drafts.add(Crop((0, 0, *self._source_size), self._source_size, self.turn))

    def nudge(self, by: Point) -> None:
        if (at := self._drafts.current) is not None:
            step = max(1, 2 / self._scale)
            self._drafts.begin_step()
            box = crop_frames.moved(self._box(at), (by[0] * step, by[1] * step), self.size_shown)
            self._put(box)

    def draw(self) -> None:
        view, current = self._views[self.turn], self._drafts.current
        left, top = self._origin
        # Only what no crop takes is dimmed, since that is what training leaves out.
        shown = view if current is None else view.point(lambda level: level // 3)
        for index in range(len(self._drafts.drafts)):
            x, y, right, bottom = self._on_canvas(self._box(index))
            box = x - left, y - top, right - left, bottom - top
            shown.paste(view.crop(box), box)
        self._shown = ImageTk.PhotoImage(shown)
        self.paste(left, top, self._shown)
        for index in sorted(range(len(self._drafts.drafts)), key=lambda index: index == current):
            self._draw_frame(index, index == current)

    def on_click(self, event: tk.Event) -> None:
        self._editor.leave_caption()
        self._drafts.begin_step()
        point = self._point(event)
        if held := self._held(point):
            index, grip = held
            turn = self.turn
            self._editor.select(index)
            self._drag = _Drag(grip, point, self._box(index), False) if turn == self.turn else None
        else:
            x, y = (round(max(0, min(*pair))) for pair in zip(point, self.size_shown, strict=True))
            self._drag = _Drag(LOWER_RIGHT, point, (x, y, x, y), True)

    def _dragged(self, event: tk.Event) -> None:
        if (drag := self._drag) is None:
            return
        point, size = self._point(event), self.size_shown
        if drag.grip == INSIDE:
            box = crop_frames.moved(
                drag.box, (point[0] - drag.start[0], point[1] - drag.start[1]), size
            )
        else:
            box = crop_frames.resized(drag.box, drag.grip, point, size, self.shapes)
        # A click with an unsteady hand makes no crop, and no frame shrinks to nothing.
        shortest = min(box[2] - box[0], box[3] - box[1])
        if drag.grip != INSIDE and (shortest < MIN_SIDE or shortest * self._scale < look.s):
            return
        if drag.is_new:
            self._drag = drag._replace(is_new=False)
            if not self.is_only_turned:
                self.add_whole()
        self._put(box)

    @property
    def is_only_turned(self) -> bool:
        """Tell whether the one crop only sets the picture upright, so that a frame replaces it."""
        return only_turn(self._drafts.parts) and not self.keeps_whole

    def _released(self, event: tk.Event) -> None:
        self._drag = None

    def _hovered(self, event: tk.Event) -> None:
        held = self._held(self._point(event))
        self.canvas.configure(cursor=_cursor(held[1]) if held else "crosshair")

    def _held(self, point: Point) -> tuple[int, Grip] | None:
        """Find the frame under the pointer: an edge of the current one, or else the smallest."""
        reach, found = look.s / self._scale, []
        for index in range(len(self._drafts.drafts)):
            left, top, right, bottom = box = self._box(index)
            grip = crop_frames.grip_at(box, point, reach)
            # A frame around all of the picture cannot move, so a drag in it makes a new one.
            if grip and not (grip == INSIDE and box == (0, 0, *self.size_shown)):
                is_current_edge = index == self._drafts.current and grip != INSIDE
                found.append((not is_current_edge, (right - left) * (bottom - top), index, grip))
        return min(found)[2:] if found else None

    def _put(self, box: Box) -> None:
        crop = self._drafts.part
        assert isinstance(crop, Crop)
        self._drafts.change(replace(crop, box=turned_box(box, self.size_shown, -self.turn)))
        self._editor.changed()

    def _box(self, index: int) -> Box:
        crop = self._drafts.drafts[index].part
        assert isinstance(crop, Crop)
        return turned_box(crop.box, self._source_size, self.turn)

    @property
    def _scale(self) -> float:
        return self._views[self.turn].width / self.size_shown[0]

    @property
    def _origin(self) -> tuple[int, int]:
        view = self._views[self.turn]
        return (self.width - view.width) // 2, (self.height - view.height) // 2

    def _point(self, event: tk.Event) -> Point:
        left, top = self._origin
        return (event.x - left) / self._scale, (event.y - top) / self._scale

    def _on_canvas(self, box: Box) -> Box:
        left, top, right, bottom = (
            start + round(edge * self._scale)
            for start, edge in zip(self._origin * 2, box, strict=True)
        )
        return left, top, right, bottom

    def _draw_frame(self, index: int, is_current: bool) -> None:
        left, top, right, bottom = box = self._on_canvas(self._box(index))
        colour, half = look.colours.accent if is_current else "white", look.xs
        self.canvas.create_rectangle(box, outline=colour, width=look.px(2 if is_current else 1))
        self.badge(left + look.s, top + look.s, str(index + 1))
        if is_current:
            for x, y in ((left, top), (right, top), (left, bottom), (right, bottom)):
                self.block(x - half, y - half, x + half, y + half, colour)


def _cursor(grip: Grip) -> str:
    if grip.across and grip.down:
        return "sizing"
    return "sb_h_double_arrow" if grip.across else "sb_v_double_arrow" if grip.down else "fleur"


class CropEditor(PartEditor):
    def __init__(self, parent: tk.Misc, loaded: Loaded, buckets: Sequence[Size]) -> None:
        super().__init__(parent, loaded.drafts, "crop", _WHILE_EMPTY)
        self._frames = frames = stack(Frames(self.stage, loaded, self))
        self._shapes: dict[Shape, Sequence[Size]] = {
            "buckets": buckets,
            "square": [(1, 1)],
            "free": (),
        }
        at_left(Tabs(self.bar, _SHAPES, "buckets", self._take_shape, "plain"))
        at_right(Button(self.bar, "Rotate", self._rotate, icon="refresh", tip="Clockwise (R)"))
        self.add_tool("Whole", self._add_whole, "Add a crop of the whole picture")
        keys: dict[str, Command] = {key: partial(frames.nudge, by) for key, by in _ARROWS.items()}
        self.take_keys(frames, keys | {"<r>": self._rotate})
        self._take_shape("buckets")

    def changed(self) -> None:
        super().changed()
        self._frames.redraw()

    def _take_shape(self, shape: Shape) -> None:
        self._frames.shapes = self._shapes[shape]

    def _add_whole(self) -> None:
        self.leave_caption()
        self.drafts.begin_step()
        if not self._frames.is_only_turned:
            self._frames.add_whole()
        self._frames.keeps_whole = True
        self.changed()

    def _rotate(self) -> None:
        """Turn all crops, since it is the photo that lies on its side."""
        self.drafts.begin_step()
        if not self.drafts.drafts:
            self._frames.add_whole()
        for index, crop in enumerate(self.drafts.parts):
            assert isinstance(crop, Crop)
            self.drafts.change(
                replace(crop, rotate=cast(Rotation, (crop.rotate + 90) % 360)), index
            )
        self.changed()
