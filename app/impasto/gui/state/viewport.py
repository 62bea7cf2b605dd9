"""Which part of a picture a canvas shows, when it is zoomed and panned."""

from dataclasses import dataclass

from impasto.dataset.media.pictures import Size

Point = tuple[float, float]
_MOST_ZOOM = 16


@dataclass
class Viewport:
    """Converts between pixels of the canvas, and places: fractions of the picture's sides."""

    picture: Size
    canvas: Size
    # At 1 the whole picture fits.
    zoom: float = 1
    # The place in the middle of the canvas.
    middle: Point = 0.5, 0.5

    @property
    def extent(self) -> Point:
        """The whole picture's size on the canvas."""
        (width, height), (across, down) = self.picture, self.canvas
        scale = self.zoom * min(across / width, down / height)
        return width * scale, height * scale

    def place_at(self, x: float, y: float) -> Point:
        (width, height), (across, down) = self.extent, self.canvas
        return self.middle[0] + (x - across / 2) / width, self.middle[1] + (y - down / 2) / height

    def visible(self) -> tuple[tuple[float, float, float, float], Size]:
        """Return the picture's box that is in sight, and its size in the middle of the canvas."""
        left, top, right, bottom = (
            min(1, max(0, share)) for share in (*self.place_at(0, 0), *self.place_at(*self.canvas))
        )
        (width, height), (across, down) = self.picture, self.extent
        size = max(1, round((right - left) * across)), max(1, round((bottom - top) * down))
        return (left * width, top * height, right * width, bottom * height), size

    def zoom_by(self, factor: float, x: float, y: float) -> None:
        """Zoom, and keep what is at that pixel where it is."""
        before = self.place_at(x, y)
        self.zoom = min(_MOST_ZOOM, max(1, self.zoom * factor))
        after, (width, height) = self.place_at(x, y), self.extent
        self.pan((after[0] - before[0]) * width, (after[1] - before[1]) * height)

    def pan(self, right: float, down: float) -> None:
        """Move the picture by so many pixels, as far as its edges allow."""

        def moved(axis: int, pixels: float) -> float:
            margin = min(0.5, self.canvas[axis] / self.extent[axis] / 2)
            return min(1 - margin, max(margin, self.middle[axis] - pixels / self.extent[axis]))

        self.middle = moved(0, right), moved(1, down)
