"""Full fine-tuning with a fused backward pass: each weight is updated as its gradient arrives."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from impasto.adapters.targets import chosen_layers
from impasto.engine.device.block_swap import home_of, one_pass, swapper_of
from impasto.engine.optimizers.optimizer import rule_for
from impasto.engine.optimizers.rounding import stochastic_round
from impasto.engine.tensors import Tensors, read_tensor
from impasto.engine.training.denoiser import Predictor
from impasto.engine.training.loss import Batch, Losses
from impasto.engine.training.text_encoders import encoder_weights
from impasto.engine.training.trainer import Diverged, PendingResult, Trainer
from impasto.models.tensors import LazyTensor, Storable, read_header
from impasto.runs.checkpoints import Checkpoint
from impasto.settings.adapter import AdapterSettings
from impasto.settings.overrides import BadSetting
from impasto_system.errors import Refused


def chosen_weights(module: nn.Module, settings: AdapterSettings) -> Tensors:
    """Return the weights of the layers that `adapter.include` and `adapter.exclude` leave."""
    weights = dict(module.named_parameters())
    layers = {name: name.removesuffix(".weight").removesuffix(".bias") for name in weights}
    chosen = set(chosen_layers(list(layers.values()), settings))
    return {name: weight for name, weight in weights.items() if layers[name] in chosen}


def _with_gradient(_: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    # On the CPU, a channels-last group norm crashes if its weight needs a gradient and its input
    # does not, as when the layers before it are not trained.
    (x,) = inputs
    return x if x.requires_grad else x.detach().requires_grad_()


class FullTrainer(Trainer):
    """Trains a model's own weights. Each tensor is clipped and checked for NaN separately."""

    def __init__(self, denoiser: Predictor) -> None:
        super().__init__(denoiser)
        self._settings = self.family.settings.train
        self._rule, self._device = rule_for(self._settings), denoiser.runner.device
        self._text = encoder_weights(denoiser.text_encoders)
        # The tables of words and places stay: updating the first would take most of a GiB.
        text = {name: w for name, w in self._text.items() if ".embeddings." not in name}
        self._weights = chosen_weights(denoiser.module, self.family.settings.adapter) | text
        for weight in self._weights.values():
            weight.requires_grad_()
        for layer in denoiser.module.modules():
            if isinstance(layer, nn.GroupNorm) and layer.affine and layer.weight.requires_grad:
                layer.register_forward_pre_hook(_with_gradient)
        self._states = {name: self._new_state(name) for name in self._weights}
        self._sums = self._new_sums()
        self._updates = torch.zeros((), dtype=torch.int64, device=self._device)
        if swapper := swapper_of(denoiser.module):
            swapper.writes_back = True

    def __call__(self, batches: Sequence[Batch], rate: float) -> PendingResult:
        *earlier, last = batches
        run, self._is_updating = self.denoiser.runner, True
        losses = [Losses.unpack(run(self._accumulate, batch.pack())) for batch in earlier]
        finished = run(self._finish, last.pack() | {"rate": torch.tensor(float(rate))})
        self._is_updating = False
        losses.append(Losses.unpack(finished[1:]))
        norm, loss = finished[0], torch.stack([each.total for each in losses]).sum()
        return self._result(loss, norm, self._row_losses(losses))

    def warm_up(self, batch: Batch) -> Tensors:
        result = self([batch] * min(2, self._settings.accumulation), 0).read()
        self._updates.zero_()
        for name, state in self._states.items():
            for key, fresh in self._new_state(name).items():
                state[key].copy_(fresh)
        return {"loss": torch.tensor(result.loss), "gradient": torch.tensor(result.gradient_norm)}

    def snapshot(self) -> tuple[Storable, Storable]:
        self._wait_for_copies()
        stored = self.denoiser.module.state_dict(keep_vars=True) | self._text
        return (
            {name: self._lazy(name, home_of(weight)) for name, weight in stored.items()},
            {name: self._lazy(name, value) for name, value in self._resumable().items()},
        )

    def restore(self, checkpoint: Checkpoint) -> bool:
        self._wait_for_copies()
        homes = {name: home_of(weight) for name, weight in self._weights.items()}
        if not self._read_into(homes, checkpoint.path):
            raise Refused(
                "The checkpoint does not fit this model's layers.",
                "Use the model that the run began with.",
            )
        state = checkpoint.optimizer_path
        return checkpoint.has_optimizer() and self._read_into(self._resumable(), state)

    def _result(self, loss: torch.Tensor, norm: torch.Tensor, rows: torch.Tensor) -> PendingResult:
        return PendingResult(torch.stack([loss, norm, norm.isfinite().logical_not().float()]), rows)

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

    def _accumulate(self, batch: Tensors) -> torch.Tensor:
        return self._backward(batch, lambda name, gradient: self._sums[name].add_(gradient))

    def _finish(self, batch: Tensors) -> torch.Tensor:
        """Run a step's last batch, and move the weights during its backward pass.

        Returns the gradient's norm, followed by the packed losses.
        """
        norms = []

        def update(name: str, gradient: torch.Tensor) -> None:
            gradient = gradient.to(torch.float32, memory_format=torch.contiguous_format)
            if self._sums:
                gradient += self._sums[name]
                self._sums[name].zero_()
            norms.append(self._move(name, self._weights[name].data, gradient, batch["rate"]))

        losses = self._backward(batch, update)
        self._updates += 1
        norm = torch.linalg.vector_norm(torch.stack(norms))
        return torch.cat([norm[None], losses])

    def _backward(self, batch: Tensors, use: Callable[[str, torch.Tensor], object]) -> torch.Tensor:
        """Return the packed losses, and hand each gradient to `use` as soon as it exists."""

        def take(name: str, weight: torch.Tensor) -> None:
            gradient, weight.grad = weight.grad, None
            assert gradient is not None
            use(name, gradient)

        # A hook that stayed would keep the whole model from being freed.
        with one_pass(self.denoiser.module), contextlib.ExitStack() as hooks:
            losses = self.denoiser.losses(Batch.unpack(batch))
            if not losses.total.requires_grad:
                raise BadSetting(
                    "adapter.include",
                    "None of the chosen layers affects the picture, so nothing would be learned.",
                    "Choose other layers with adapter.include and adapter.exclude.",
                )
            for name, weight in self._weights.items():
                hook = functools.partial(take, name)
                hooks.enter_context(weight.register_post_accumulate_grad_hook(hook))
            losses.total.backward()
        return losses.pack()

    def _move(
        self, name: str, weight: torch.Tensor, gradient: torch.Tensor, rate: torch.Tensor
    ) -> torch.Tensor:
        """Update one whole tensor, and return its gradient's norm."""
        norm: torch.Tensor = torch.linalg.vector_norm(gradient)
        is_finite, most = norm.isfinite(), self._settings.clip_norm
        scale = (most / norm).clamp(max=1) if most else torch.ones_like(norm)
        gradient.mul_(torch.where(is_finite, scale, 0)).nan_to_num_(0)
        exact = weight.float()
        if name in self._text:
            rate = rate * (self._settings.text_learning_rate / self._settings.learning_rate)
        self._rule.step(exact, gradient, self._states[name], rate * is_finite)
        if exact is not weight:
            salt = zlib.crc32(f"{self._settings.seed} {name}".encode())
            weight.copy_(stochastic_round(exact, self._updates, salt))
        return norm

    def _lazy(self, name: str, tensor: torch.Tensor) -> LazyTensor:
        def read() -> np.ndarray[Any, Any]:
            value = self._fetch(name, tensor)
            if value.numel() and not torch.stack(value.aminmax()).isfinite().all():
                raise Diverged("The model's weights are no longer finite")
            return value.cpu().flatten().view(torch.uint8).numpy()

        return LazyTensor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), read)

    def _read_into(self, tensors: Tensors, path: Path) -> bool:
        """Fill all the tensors from a file, or none if it lacks one."""
        header = read_header(path)
        stored = {name: header.tensor(name) for name in tensors if name in header.tensors}
        if any(name not in stored or stored[name].shape != t.shape for name, t in tensors.items()):
            return False
        for name, tensor in tensors.items():
            self._store(name, tensor, read_tensor(stored[name]))
        return True

    def _fetch(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor's whole value, which a sharded model has to gather."""
        return tensor

    def _store(self, name: str, tensor: torch.Tensor, value: torch.Tensor) -> None:
        tensor.copy_(value)
