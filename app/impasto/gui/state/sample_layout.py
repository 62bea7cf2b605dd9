"""Fits a run's samples into a view. Each step is a strip of tiles, and strips wrap like words."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SampleLayout:
    """All lengths are in pixels."""

    width: int
    height: int
    steps: int
    columns: int
    # A sample's height over its width.
    shape: float
    # Between two tiles of a strip, and between two strips.
    tile_gap: int
    strip_gap: int
    # What a row of strips needs besides its tiles.
    label_height: int

    def large(self, least: int) -> tuple[int, int]:
        """Return the strips in a row and a tile's width, so that about two rows fill the view."""
        wanted = max(least, 1.15 * self._fitting_down(2))
        counts = range(1, self.steps + 1)
        across = next((n for n in counts if self._fitting_across(n) <= wanted), self.steps)
        if self._fitting_across(across) < least:
            across = max(1, across - 1)
        return across, max(least, min(self._fitting_across(across), self._fitting_down(1)))

    def overview(self, least: int) -> tuple[int, int]:
        """Return the same for the largest tiles with which all steps fit, but at least `least`."""
        counts = [n for n in range(1, self.steps + 1) if self._fitting_across(n) >= least] or [1]
        widths = {
            n: min(self._fitting_across(n), self._fitting_down(math.ceil(self.steps / n)))
            for n in counts
        }
        across = max(counts, key=lambda n: (widths[n], n))
        return across, max(least, widths[across])

    def sized(self, wanted: int) -> tuple[int, int]:
        """Return the same for tiles at least `wanted` wide. They grow to fill their row."""
        fitting = (self.width + self.strip_gap) // (
            self.columns * (wanted + self.tile_gap) - self.tile_gap + self.strip_gap
        )
        if not 0 < fitting <= self.steps:
            return max(1, min(fitting, self.steps)), wanted
        return fitting, self._fitting_across(fitting)

    def zoomed(self, width: int, factor: float, least: int, most: int) -> int:
        """Return a `wanted` that makes tiles of `width` larger or smaller, as far as it can go."""
        wanted = width
        while least < (wanted := round(wanted * factor)) < most:
            if abs(self.sized(wanted)[1] / width - 1) > 0.1:
                break
        return max(least, min(wanted, most))

    def _fitting_across(self, strips: int) -> int:
        strip = (self.width + self.strip_gap) // strips - self.strip_gap
        return (strip + self.tile_gap) // self.columns - self.tile_gap

    def _fitting_down(self, rows: int) -> int:
        return int((self.height // rows - self.label_height) / self.shape)
