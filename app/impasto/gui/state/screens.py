"""Rectangles of the screen, and how a menu or a window is kept inside one."""

from typing import NamedTuple


class Area(NamedTuple):
    left: int
    top: int
    width: int
    height: int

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
