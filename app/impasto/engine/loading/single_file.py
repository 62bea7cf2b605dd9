"""Reads a component from a file in its publisher's layout, one tensor at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from impasto.engine.loading.quantised import can_store_fp8
from impasto.engine.tensors import read_tensor
from impasto.models.folder import ModelFolder
from impasto.models.key_map import KeyMap, network_tensors
from impasto.models.tensors import StoredTensor
from impasto_system.errors import Refused


def component_weights(model: ModelFolder, component: str, empty: Any) -> "StoredWeights":
    """`empty` is the component's skeleton."""
    if component not in model.parts:
        raise model.lack()
    return StoredWeights(model, component, empty)


class StoredWeights(Mapping[str, torch.Tensor]):
    """By the skeleton's names. All are checked at once, and each is read when it is asked for."""

    def __init__(self, model: ModelFolder, component: str, empty: Any) -> None:
        network, config = model.parts[component], model.config(component)
        stored, keys = network_tensors(network, config), KeyMap(network.layout, config)
        parameters = dict(empty.named_parameters())
        self._optional = network.layout.optional
        self._found: dict[str, tuple[StoredTensor | None, torch.Size]] = {}
        saved = empty.state_dict()
        buffers = {name: buffer for name, buffer in empty.named_buffers() if name in saved}
        for name, wanted in (buffers | parameters).items():
            piece = stored.get(keys.usual(name))
            if name in self._optional if piece is None else _fits(piece, wanted.shape):
                self._found[name] = piece, wanted.shape
            elif name in parameters or wanted.is_floating_point():
                raise Refused(
                    f"{network.place} lacks {component}.{name} as {model.spec.title} has it.",
                    "It is a pruned or altered model. Use another file.",
                )

    def read(self, name: str, device: torch.device, dtype: torch.dtype | None) -> torch.Tensor:
        piece, shape = self._found[name]
        if piece is None:
            zeros = torch.zeros(shape, device=device, dtype=dtype)
            return zeros.fill_diagonal_(1) if self._optional[name] == "identity" else zeros
        tensor = read_tensor(piece).reshape(shape)
        if piece.is_fp8 and not can_store_fp8(device):
            tensor = tensor.float()
        if piece.scale:
            tensor = tensor.to(device).float().mul_(piece.scale.values().item())
        return tensor.to(device, dtype)

    def fp8_scales(self) -> dict[str, float]:
        """By layer, for those that are stored in fp8."""
        return {
            name.removesuffix(".weight"): piece.scale.values().item() if piece.scale else 1.0
            for name, (piece, _) in self._found.items()
            if piece and piece.is_fp8 and name.endswith(".weight")
        }

    def pieces(self) -> dict[str, StoredTensor]:
        return {name: piece for name, (piece, _) in self._found.items() if piece}

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.read(name, torch.device("cpu"), None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)


def _fits(piece: StoredTensor, shape: torch.Size) -> bool:
    """A convolution of one pixel and a linear layer are the same weights."""
    return [size for size in piece.shape if size != 1] == [size for size in shape if size != 1]
