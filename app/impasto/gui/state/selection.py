"""Positions in a list, chosen as in a file manager."""

from dataclasses import dataclass, field


@dataclass
class Selection:
    current: int | None = None
    chosen: set[int] = field(default_factory=set)
    _anchor: int = 0

    def move_to(self, position: int, *, extend: bool = False, toggle: bool = False) -> None:
        if extend:
            low, high = sorted((self._anchor, position))
            self.chosen = set(range(low, high + 1))
        else:
            self.chosen = (self.chosen ^ {position} if toggle else set()) or {position}
            self._anchor = position
        self.current = position if position in self.chosen else min(self.chosen)
