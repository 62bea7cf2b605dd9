"""Full fine-tuning. Each weight moves as soon as its gradient exists, so no gradient is kept."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from impasto.engine.device.block_swap import home_of, one_pass, swapper_of
from impasto.engine.optimizers import rule_for
from impasto.engine.optimizers.rounding import round_at_random
from impasto.engine.tensors import Tensors, read_tensor
from impasto.engine.training.trainer import Diverged, PendingResult, Predictor, Trainer
from impasto.models.tensors import LazyTensor, Storable, read_header, stored_tensor
from impasto.runs.checkpoints import Checkpoint
from impasto_system.errors import Refused


class FullTrainer(Trainer):
    """The whole gradient is never at hand, so each tensor's is clipped and guarded by itself."""

    def __init__(self, denoiser: Predictor) -> None:
        self.denoiser, self._settings = denoiser, denoiser.family.settings.train
        self._rule, self._device = rule_for(self._settings), denoiser.runner.device
        self._weights = dict(denoiser.module.requires_grad_().named_parameters())
        self._states = {name: self._new_state(name) for name in self._weights}
        self._sums = self._new_sums()
        self._updates = torch.zeros((), dtype=torch.int64, device=self._device)
        if streamer := swapper_of(denoiser.module):
            streamer.writes_back = True

    def __call__(self, batches: Sequence[Tensors], rate: float) -> PendingResult:
        *earlier, last = batches
        self._is_updating = True
        losses = [self.denoiser.runner(self._gather, batch) for batch in earlier]
        result = self.denoiser.runner(self._finish, last | {"rate": torch.tensor(float(rate))})
        self._is_updating = False
        result[0] += sum(losses)
        return PendingResult(result)

    def rehearse(self, batch: Tensors) -> Tensors:
        result = self([batch] * min(2, self._settings.accumulation), 0).read()
        self._updates.zero_()
        for name, state in self._states.items():
            for key, fresh in self._new_state(name).items():
                state[key].copy_(fresh)
        return {"loss": torch.tensor(result.loss), "gradient": torch.tensor(result.gradient_norm)}

    def snapshot(self) -> tuple[Storable, Storable]:
        self._wait_for_copies()
        stored = self.denoiser.module.state_dict(keep_vars=True)
        return (
            {name: self._deferred(name, home_of(weight)) for name, weight in stored.items()},
            {name: self._deferred(name, value) for name, value in self._resumable().items()},
        )

    def restore(self, saved: Checkpoint) -> bool:
        self._wait_for_copies()
        homes = {name: home_of(weight) for name, weight in self._weights.items()}
        if not self._read_into(homes, saved.path):
            raise Refused(
                "The checkpoint does not fit this model's layers.",
                "Use the model that the run began with.",
            )
        return saved.has_optimizer() and self._read_into(self._resumable(), saved.optimizer_path)

    def _new_state(self, name: str) -> Tensors:
        return self._rule.new_state(self._weights[name].shape, self._device)

    def _new_sums(self) -> Tensors:
        summed = self._weights if self._settings.accumulation > 1 else {}
        # In bf16, later batches would be rounded away against the sum of the earlier ones.
        return {name: torch.zeros_like(w, dtype=torch.float32) for name, w in summed.items()}

    def _resumable(self) -> Tensors:
        return {"updates": self._updates} | {
            f"{self._settings.optimizer}.{key}/{name}": value
            for name, state in self._states.items()
            for key, value in state.items()
        }

    def _wait_for_copies(self) -> None:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).synchronize()

    def _gather(self, batch: Tensors) -> torch.Tensor:
        with one_pass(self.denoiser.module):
            loss = self.denoiser.loss(batch)
            self._backward(loss, lambda name, gradient: self._sums[name].add_(gradient))
        return loss.detach()

    def _finish(self, batch: Tensors) -> torch.Tensor:
        norms = []

        def update(name: str, gradient: torch.Tensor) -> None:
            gradient = gradient.to(torch.float32, memory_format=torch.contiguous_format)
            if self._sums:
                gradient += self._sums[name]
                self._sums[name].zero_()
            norms.append(torch.linalg.vector_norm(gradient))
            self._move(name, gradient, norms[-1], batch["rate"])

        with one_pass(self.denoiser.module):
            loss = self.denoiser.loss(batch)
            self._backward(loss, update)
        self._updates += 1
        norm = torch.linalg.vector_norm(torch.stack(norms))
        return torch.stack([loss.detach(), norm, norm.isfinite().logical_not().float()])

    def _backward(self, loss: torch.Tensor, use: Callable[[str, torch.Tensor], object]) -> None:
        def take(name: str, weight: torch.Tensor) -> None:
            gradient, weight.grad = weight.grad, None
            assert gradient is not None
            use(name, gradient)

        # A hook that stayed would keep the whole model from being freed.
        with contextlib.ExitStack() as hooks:
            for name, weight in self._weights.items():
                hook = functools.partial(take, name)
                hooks.enter_context(weight.register_post_accumulate_grad_hook(hook))
            loss.backward()

    def _move(
        self,
        name: str,
        gradient: torch.Tensor,
        norm: torch.Tensor,
        rate: torch.Tensor,
        weight: torch.Tensor | None = None,
    ) -> None:
        is_finite, most = norm.isfinite(), self._settings.clip_norm
        scale = (most / norm).clamp(max=1) if most else torch.ones_like(norm)
        gradient.mul_(torch.where(is_finite, scale, 0)).nan_to_num_(0)
        weight = self._weights[name].data if weight is None else weight
        exact = weight.float()
        self._rule.step(exact, gradient, self._states[name], rate * is_finite)
        if exact is not weight:
            salt = zlib.crc32(f"{self._settings.seed} {name}".encode())
            weight.copy_(round_at_random(exact, self._updates, salt))

    def _deferred(self, name: str, tensor: torch.Tensor) -> LazyTensor:
        def read() -> np.ndarray[Any, Any]:
            value = self._fetch(name, tensor)
            if value.numel() and not torch.stack(value.aminmax()).isfinite().all():
                raise Diverged("The model's weights are no longer finite")
            return value.cpu().flatten().view(torch.uint8).numpy()

        return LazyTensor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), read)

    def _read_into(self, tensors: Tensors, path: Path) -> bool:
        """All or nothing."""
        header = read_header(path)
        pieces = {name: stored_tensor(header, name) for name in tensors if name in header.tensors}
        if any(name not in pieces or pieces[name].shape != t.shape for name, t in tensors.items()):
            return False
        for name, tensor in tensors.items():
            self._store(name, tensor, read_tensor(pieces[name]))
        return True

    def _fetch(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Its whole value, which a sharded model has to gather."""
        return tensor

    def _store(self, name: str, tensor: torch.Tensor, value: torch.Tensor) -> None:
        tensor.copy_(value)
