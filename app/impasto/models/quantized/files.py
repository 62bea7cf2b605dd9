"""Reads a model's files, whether they are safetensors or GGUF, and quantized or not."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from impasto.models.quantized.comfy import comfy_weights
from impasto.models.quantized.gguf_file import GgufHeader, is_gguf, read_gguf_header
from impasto.models.quantized.packed import PackedTensor
from impasto.models.tensors import Header, StoredTensor, read_header


def read_model_header(path: Path) -> Header:
    return read_gguf_header(path) if is_gguf(path) else read_header(path)


def packed_weights(headers: Sequence[Header], prefix: str) -> dict[str, PackedTensor]:
    """Return a network's quantized weights, by their whole names.

    Raises UnreadableQuantization if any has no decoder.
    """
    if not isinstance(headers[0], GgufHeader):
        return comfy_weights(headers, prefix)
    tensors = ((n, h.tensor(n)) for h in headers for n in h.tensors if n.startswith(prefix))
    return {name: tensor for name, tensor in tensors if isinstance(tensor, PackedTensor)}


def locate_network(files: Iterable[Path], prefix: str) -> dict[str, StoredTensor]:
    """Return the weights under a prefix, by the rest of their names."""
    headers = [read_model_header(file) for file in files]
    weights = {name: each for header in headers for name, each in header.weights(prefix).items()}
    packed = packed_weights(headers, prefix)
    return weights | {name.removeprefix(prefix): tensor for name, tensor in packed.items()}
