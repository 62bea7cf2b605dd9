"""A moving average of the weights, which is smoother than any one step's."""

import torch


class MovingAverage:
    """Its memory grows with the run, to about the last tenth of it, until `decay` limits it."""

    def __init__(self, like: torch.Tensor, decay: float) -> None:
        self._decay = decay
        self._average, self._count = torch.zeros_like(like), like.new_zeros(())
        self.state = {"ema.average": self._average, "ema.count": self._count}

    def add(self, weights: torch.Tensor, skipped: torch.Tensor) -> None:
        decay = (self._count / (self._count + 9)).clamp(max=self._decay)
        self._average.lerp_(weights, torch.where(skipped, 0, 1 - decay))
        self._count.add_(skipped.logical_not())

    def result(self, weights: torch.Tensor) -> torch.Tensor:
        """`weights`, until there is something to average."""
        return torch.where(self._count == 0, weights, self._average)
