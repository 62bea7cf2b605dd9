"""Rectangles of the screen, and how a menu or a window is kept inside one."""

from typing import NamedTuple

# X11 holds a coordinate in 16 bits.
_FARTHEST = 2**15 - 1
# How far below a window's top its title bar can be held. Windows has an unseen border above it.
_TITLE_BAR = 16


class Area(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def is_plausible(self) -> bool:
        return min(self.width, self.height) > 0 and max(map(abs, self)) <= _FARTHEST

    @property
    def handle(self) -> tuple[int, int]:
        """The middle of the title bar of a window that has this frame."""
        return self.left + self.width // 2, self.top + _TITLE_BAR

    def shown_in(self, monitor: "Area") -> "Area | None":
        """Return this frame cut to a monitor's size, or None if its title bar is not on it."""
        x, y = self.handle
        if not (0 <= x - monitor.left < monitor.width and 0 <= y - monitor.top < monitor.height):
            return None
        if self.width <= monitor.width and self.height <= monitor.height:
            return self
        size = min(self.width, monitor.width), min(self.height, monitor.height)
        return Area(monitor.left, monitor.top, *size)

    def fitted(
        self, across: tuple[int, int], down: tuple[int, int], width: int, height: int
    ) -> tuple[int, int]:
        """Return the corner of a box that lies inside this area.

        `across` and `down` each give where the box starts, and where it ends if it has no room.
        """
        return (
            _fitted(*across, width, self.left, self.width),
            _fitted(*down, height, self.top, self.height),
        )


def _fitted(start: int, else_end: int, length: int, least: int, room: int) -> int:
    if start + length > least + room and else_end - length >= least:
        start = else_end - length
    return max(least, min(start, least + room - length))
