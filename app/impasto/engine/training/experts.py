"""Trains several denoisers of one shape, which take turns in one module and one adapter."""

from collections.abc import Callable

from impasto.engine.optimizers.optimizer import Optimizer
from impasto.engine.training.trainer import AdapterTrainer, Denoiser
from impasto.models.tensors import Arrays
from impasto.runs.checkpoints import Checkpoint


class ExpertsTrainer(AdapterTrainer):
    """`bring` puts an expert's frozen weights in the module; `begin` gives it its first adapter."""

    def __init__(
        self,
        denoiser: Denoiser,
        optimizer: Optimizer,
        bring: Callable[[int], None],
        begin: Callable[[int], None],
    ) -> None:
        super().__init__(denoiser, optimizer)
        self._bring, self._begin = bring, begin
        self._names = list(denoiser.family.components.experts)
        self._unused = super().snapshot()
        self._waiting: dict[int, tuple[Arrays, Arrays]] = {}
        # None while the module holds a part of each.
        self._current: int | None = 0

    def use_expert(self, expert: int) -> None:
        if expert == self._current:
            return
        self._note_current()
        self._current = None
        self._bring(expert)
        self._load(*self._waiting.get(expert, self._unused))
        if expert not in self._waiting:
            self._begin(expert)
        self._current = expert

    def snapshot(self) -> tuple[Arrays, Arrays]:
        for expert in range(len(self._names)):
            if expert not in self._waiting:
                self.use_expert(expert)
            self._note_current()
        weights, state = (
            {
                f"{name}/{key}": value
                for expert, name in enumerate(self._names)
                for key, value in self._waiting[expert][part].items()
            }
            for part in (0, 1)
        )
        return weights, state

    def restore(self, saved: Checkpoint) -> bool:
        weights, state, is_kept = saved.weights(), saved.optimizer() or {}, True
        for expert, name in enumerate(self._names):
            self._load(*self._unused)
            is_kept &= self._load(_part(weights, name), _part(state, name))
            self._waiting[expert] = super().snapshot()
        if self._current is not None:
            self._load(*self._waiting[self._current])
        return is_kept

    def _note_current(self) -> None:
        if self._current is not None:
            self._waiting[self._current] = super().snapshot()


def _part(arrays: Arrays, expert: str) -> Arrays:
    prefix = f"{expert}/"
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
