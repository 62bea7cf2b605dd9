"""Trains several denoisers of one shape, which take turns in one module and one adapter."""

from collections.abc import Callable

from impasto.engine.optimizers.optimizer import Optimizer
from impasto.engine.training.denoiser import Denoiser
from impasto.engine.training.trainer import AdapterTrainer
from impasto.models.tensors import Arrays


class ExpertsTrainer(AdapterTrainer):
    """Keeps each expert's adapter and optimizer state in RAM while another is trained.

    `load_expert` puts an expert's frozen weights in the module; `initialise` starts its adapter.
    """

    def __init__(
        self,
        denoiser: Denoiser,
        optimizer: Optimizer,
        load_expert: Callable[[int], None],
        initialise: Callable[[int], None],
    ) -> None:
        super().__init__(denoiser, optimizer)
        self._load_expert, self._initialise = load_expert, initialise
        self._names = list(self.family.components.experts)
        self._untrained = super().snapshot()
        self._snapshots: dict[int, tuple[Arrays, Arrays]] = {}
        # None during a switch, when the module holds parts of two experts.
        self._current: int | None = 0

    def use_expert(self, expert: int) -> None:
        if expert == self._current:
            return
        self._store_current()
        self._current = None
        self._load_expert(expert)
        super().load(*self._snapshots.get(expert, self._untrained))
        if expert not in self._snapshots:
            self._initialise(expert)
        self._current = expert

    def snapshot(self) -> tuple[Arrays, Arrays]:
        weights: Arrays = {}
        state: Arrays = {}
        for expert, name in enumerate(self._names):
            if expert not in self._snapshots:
                self.use_expert(expert)
            self._store_current()
            own_weights, own_state = self._snapshots[expert]
            weights |= {f"{name}/{key}": array for key, array in own_weights.items()}
            state |= {f"{name}/{key}": array for key, array in own_state.items()}
        return weights, state

    def load(self, weights: Arrays, state: Arrays) -> bool:
        has_state = True
        for expert, name in enumerate(self._names):
            super().load(*self._untrained)
            has_state &= super().load(_part(weights, name), _part(state, name))
            self._snapshots[expert] = super().snapshot()
        if self._current is not None:
            super().load(*self._snapshots[self._current])
        return has_state

    def _store_current(self) -> None:
        if self._current is not None:
            self._snapshots[self._current] = super().snapshot()


def _part(arrays: Arrays, expert: str) -> Arrays:
    prefix = f"{expert}/"
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
