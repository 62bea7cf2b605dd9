"""Tries a plan on the real model before the first step, and checks the graph that it captures."""

import itertools

import torch

from impasto.engine.tensors import Tensors
from impasto.engine.training.batches import Batches
from impasto.engine.training.trainer import Trainer
from impasto.planning.plan import Plan
from impasto_system.progress import Reporter

# Two eager passes differ too, since attention's backward pass adds in no fixed order.
_TOLERANCE = {"loss": 0.01, "gradient": 0.1}


class ReplayDiffers(Exception):
    """A graph gave other numbers than the same function did eagerly."""


def warm_up(trainer: Trainer, batches: Batches, plan: Plan, reporter: Reporter) -> None:
    """Confirm the plan on the largest bucket.

    With graphs, every bucket runs eagerly now, while the graph pool is empty: later there might be
    no VRAM for both. The largest is then captured first, so that the rest fit in its memory.
    """
    trials = list(itertools.islice(batches.one_of_each_shape(), None if plan.graph else 1))
    trials += trials[:1] if plan.graph else []
    outcomes = []
    for done, batch in enumerate(trials):
        reporter.progress("Compiling" if plan.compile else "Trying the plan", done, len(trials))
        outcomes.append(trainer.warm_up(batch))
    if trainer.uses_graphs:
        _require_same(outcomes[0], outcomes[-1])


def _require_same(eager: Tensors, replayed: Tensors) -> None:
    for name, right in eager.items():
        # In fp16 the first loss scale may be too large, which the first steps put right.
        if right.isfinite().all():
            error = torch.dist(replayed[name], right) / right.norm().clamp(min=1e-12)
            if not error <= _TOLERANCE[name]:
                raise ReplayDiffers(f"A replayed graph's {name} was off by {error:.0%}.")
