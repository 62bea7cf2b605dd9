"""A full fine-tune whose weights and gradients are split by rows across the ranks, with FSDP2.

An update needs a tensor whole: for its clipping norm, Adafactor's means, the blocks of 8-bit
moments and stochastic rounding. So each tensor has an owner, which holds its optimizer state,
is sent its shards, and updates it exactly as one GPU would.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from impasto.engine.device.graphs import GraphRunner
from impasto.engine.device.policy import DTYPES
from impasto.engine.distributed.communication import Rpc, exchange
from impasto.engine.families.base import Family
from impasto.engine.loading.placement import Placement
from impasto.engine.tensors import Tensors
from impasto.engine.training.build import load_module
from impasto.engine.training.denoiser import Predictor
from impasto.engine.training.full import FullTrainer
from impasto.engine.training.loss import Batch
from impasto.engine.training.trainer import PendingResult
from impasto.planning.plan import Plan
from impasto_system.progress import Reporter


def load_sharded(
    family: Family, plan: Plan, device: torch.device, reporter: Reporter, group: Any, rpc: Rpc
) -> "ShardedTrainer":
    """Load the model, sharding each block as soon as it is read, so that no GPU holds it all."""
    mesh, dtype = DeviceMesh.from_group(group, device.type), DTYPES[plan.precision]

    def shard(module: nn.Module) -> None:
        # FSDP2 needs a single dtype, so scalars and the few fp32 weights are left unsharded.
        whole = {w for w in module.parameters() if w.dtype != dtype or not w.ndim}
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        fully_shard(module.requires_grad_(), mesh=mesh, mp_policy=policy, ignored_params=whole)

    placement = Placement(find_blocks=family.blocks, when_filled=shard)
    root = _Root(family, load_module(family, plan, device, reporter, placement))
    shard(root)
    denoiser = _ShardedPredictor(root, GraphRunner(device, False, reporter))
    return ShardedTrainer(denoiser, group, rpc)


class _Root(nn.Module):
    """A module around `predict`: FSDP2 must see a pass begin, and a family may call only parts."""

    def __init__(self, family: Family, denoiser: nn.Module) -> None:
        super().__init__()
        self.family, self.denoiser = family, denoiser

    def forward(self, inputs: Tensors) -> torch.Tensor:
        return self.family.predict(self.denoiser, inputs).to(torch.float32, copy=True)


class _ShardedPredictor(Predictor):
    def __init__(self, root: _Root, runner: GraphRunner) -> None:
        super().__init__(root.family, root.denoiser, runner)
        self._root: Any = root

    def _forward(self, inputs: Tensors) -> torch.Tensor:
        prediction: torch.Tensor = self._root(inputs)
        # FSDP2 keeps the root's weights gathered for a backward pass.
        if not torch.is_grad_enabled():
            self._root.reshard()
        return prediction


class ShardedTrainer(FullTrainer):
    """One rank's shards. The leader calls `snapshot` and `restore`, and every rank the rest."""

    def __init__(self, denoiser: Predictor, group: Any, rpc: Rpc) -> None:
        self._group, self._rpc = group, rpc
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        weights = dict(denoiser.module.named_parameters())
        names = [name for name, weight in weights.items() if isinstance(weight, DTensor)]
        names.sort(key=lambda name: -weights[name].numel())
        # In each round every rank updates one tensor. Sorting keeps those alike in size.
        size = self._world_size
        self._rounds = [names[n : n + size] for n in range(0, len(names), size)]
        self._owners = dict(zip(names, itertools.cycle(range(size))))
        super().__init__(denoiser)
        self._from_mean_to_sum = self._world_size / _mean_of_ones(group, self._device)
        self._stored = denoiser.module.state_dict(keep_vars=True) | self._resumable()
        rpc.offer(self._gather_stored, self._scatter_stored)

    def __call__(self, batches: Sequence[Batch], rate: float) -> PendingResult:
        self._is_updating = True
        loss, losses = torch.zeros((), device=self._device), []
        for batch in batches:
            losses.append(part := self.denoiser.losses(batch.to(self._device)))
            part.total.backward()
            loss += part.total.detach()
        with torch.no_grad():
            square = self._update(torch.full_like(loss, rate))
        self._updates += 1
        sums = torch.stack([loss, square])
        rows = self._row_losses(losses, self._rank, self._world_size)
        dist.all_reduce(sums, group=self._group)
        dist.all_reduce(rows, group=self._group)
        self._is_updating = False
        return self._result(sums[0], sums[1].sqrt(), rows)

    def _update(self, rate: torch.Tensor) -> torch.Tensor:
        """Move the weights, and return this rank's part of the gradient's squared norm."""
        square = torch.zeros_like(rate)
        for names in self._rounds:
            square += self._update_round(names, rate)
        for name, weight in self._weights.items():
            if name not in self._owners and weight.grad is not None:
                gradient = weight.grad.to(torch.float32, memory_format=torch.contiguous_format)
                dist.all_reduce(gradient, group=self._group)
                square += self._move(name, weight.data, gradient, rate).square() / self._world_size
            weight.grad = None
        return square

    def _update_round(self, names: Sequence[str], rate: torch.Tensor) -> torch.Tensor | float:
        # Some layers get no gradient, and they are the same on all ranks.
        used = {self._owners[name]: name for name in names if self._weights[name].grad is not None}
        if not used:
            return 0.0
        nothing = _local(self._weights[names[0]]).new_empty(0)
        shards, outgoing = [nothing] * self._world_size, [nothing] * self._world_size
        for owner, name in used.items():
            shards[owner] = _local(self._weights[name])
            outgoing[owner] = torch.stack([shards[owner], _local(self._weights[name].grad)])
        own = used.get(self._rank)
        parts = self._shard_shapes(self._weights[own].shape if own else (0,))
        incoming = exchange(outgoing, [(2, *shape) for shape in parts], self._group)
        weight, gradient = (torch.cat([pair[side] for pair in incoming]) for side in (0, 1))
        del outgoing, incoming
        # FSDP2 averages gradients over the ranks, but their losses are meant to be summed.
        gradient = gradient.float().mul_(self._from_mean_to_sum)
        square = self._move(own, weight, gradient, rate).square() if own else 0.0
        outgoing = list(weight.split([shape[0] for shape in parts]))
        moved = exchange(outgoing, [shard.shape for shard in shards], self._group)
        for owner in used:
            shards[owner].copy_(moved[owner])
        return square

    def _shard_shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        """Cut a shape as FSDP2 does: in equal parts, until the rows run out."""
        rows, *rest = shape
        most = math.ceil(rows / self._world_size)
        return [(max(0, min(most, rows - n * most)), *rest) for n in range(self._world_size)]

    def _new_state(self, name: str) -> Tensors:
        """Make a tensor's optimizer state: only its shapes, if another rank owns it."""
        is_own = self._owners.get(name, self._rank) == self._rank
        device = self._device if is_own else torch.device("meta")
        return self._rule.new_state(self._weights[name].shape, device)

    def _new_sums(self) -> Tensors:
        return {}

    def _fetch(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return self._rpc.call(self._gather_stored, name)

    def _store(self, name: str, tensor: torch.Tensor, value: torch.Tensor) -> None:
        self._rpc.call(self._scatter_stored, name, value=value)

    @torch.no_grad()
    def _gather_stored(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._stored[name]
        if isinstance(tensor, DTensor):
            parts = self._shard_shapes(tensor.shape if self._rank == 0 else (0,))
            outgoing = [_local(tensor), *[_local(tensor)[:0]] * (self._world_size - 1)]
            return torch.cat(exchange(outgoing, parts, self._group))
        # The optimizer's entries end in their weight's name.
        if owner := self._owners.get(name.partition("/")[2]):
            tensor = torch.empty_like(tensor, device=self._device) if tensor.is_meta else tensor
            dist.broadcast(tensor, owner, self._group)
        return tensor.detach()

    @torch.no_grad()
    def _scatter_stored(self, name: str, value: torch.Tensor | None = None) -> None:
        tensor = self._stored[name]
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
        dist.broadcast(whole if value is None else whole.copy_(value), 0, self._group)
        if isinstance(tensor, DTensor):
            rows = [shape[0] for shape in self._shard_shapes(tensor.shape)]
            _local(tensor).copy_(whole.split(rows)[self._rank])
        elif not tensor.is_meta:
            tensor.copy_(whole)


def _mean_of_ones(group: Any, device: torch.device) -> float:
    """Average ones as FSDP2 would, to detect that gloo in torch 2.7 sums when asked to average."""
    ones = torch.ones(dist.get_world_size(group), device=device)
    mean = ones.new_empty(1)
    dist.reduce_scatter_tensor(mean, ones, dist.ReduceOp.AVG, group)
    return round(mean.item())


def _local(tensor: torch.Tensor | None) -> torch.Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.to_local()
