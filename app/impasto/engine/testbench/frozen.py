"""A loaded model that is never trained, and takes one adapter after another."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from impasto.adapters.block_strengths import block_of, strength_of
from impasto.adapters.targets import examples_of
from impasto.engine.adapters.applied import Factors, Sockets, factors_of_checkpoint, factors_of_file
from impasto.engine.device.graphs import GraphRunner
from impasto.engine.device.policy import DTYPES
from impasto.engine.families.base import Family
from impasto.engine.loading.loader import load_frozen
from impasto.engine.training.build import hold_frozen_loras, load_expert, load_module
from impasto.engine.training.denoiser import Predictor
from impasto.engine.training.text_encoders import trained_encoders
from impasto.engine.training.trainer import Evaluator
from impasto.planning.adapter_start import start_file
from impasto.planning.plan import Plan
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.testbench.variants import stamp_of
from impasto_system.progress import Reporter


class FrozenModel(Evaluator):
    def __init__(
        self, family: Family, plan: Plan, device: torch.device, reporter: Reporter
    ) -> None:
        self._plan, self._reporter, dtype = plan, reporter, DTYPES[plan.precision]
        module = load_module(family, plan, device, reporter)
        names = trained_encoders(family)
        encoders = {name: load_frozen(family.model, name, device, dtype) for name in names}
        runner = GraphRunner(device, False, reporter)
        super().__init__(Predictor(family, module, runner, text_encoders=encoders))
        self._layers = dict(module.named_modules())
        self.denoiser.frozen = hold_frozen_loras(
            family, module, plan, device, reporter, only_draws=True
        )
        self._sockets = Sockets(family, module, encoders)
        self._source: Checkpoint | Path | None = None
        self._strength, self._blocks = 0.0, ""
        # None during a switch, when the module holds parts of two experts.
        self._expert: int | None = 0
        self._last_read: tuple[object, Factors] | None = None

    def wear(
        self,
        source: Checkpoint | Path | None,
        strength: float,
        reporter: Reporter,
        blocks: str = "",
    ) -> None:
        """Choose the adapter that `eval_weights` puts on, or with None the base model."""
        self._source, self._strength, self._reporter = source, strength, reporter
        self._blocks = blocks

    @contextlib.contextmanager
    def eval_weights(self, expert: int) -> Iterator[None]:
        self.use_expert(expert)
        try:
            if self._source and self._strength:
                factors = self._factors(self._source, expert)
                if left_out := self._sockets.apply(factors, self._strength_of):
                    self._reporter.notice(
                        f"{factors.path.name} is drawn without {len(left_out)} of its layers, so "
                        f"it may look different elsewhere: {examples_of(left_out)}."
                    )
            yield
        finally:
            self._sockets.clear()

    def use_expert(self, expert: int) -> None:
        if expert == self._expert:
            return
        device, self._expert = self.denoiser.runner.device, None
        load_expert(expert, self._layers, self.family, self._plan, device, self._reporter)
        if self.denoiser.frozen:
            self.denoiser.frozen.use_expert(expert)
        self._expert = expert

    def _strength_of(self, layer: str) -> float:
        return self._strength * strength_of(block_of(layer, self.family.model.spec), self._blocks)

    def _factors(self, source: Checkpoint | Path, expert: int) -> Factors:
        name, spec = [*self.family.components.experts, ""][expert], self.family.model.spec
        path = source.path if isinstance(source, Checkpoint) else start_file(source, spec, name)
        key = path, stamp_of(path), name
        if self._last_read is None or self._last_read[0] != key:
            if isinstance(source, Checkpoint):
                self._last_read = key, factors_of_checkpoint(source, name)
            else:
                self._last_read = key, factors_of_file(path, self.family)
        return self._last_read[1]
