"""Writes an ONNX graph node by node. Weights go straight to a file beside it, one at a time."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
CONTRIB = "com.microsoft"
Shape = Sequence[int | str]

_OPSETS = {"": 20, CONTRIB: 1}
_IR_VERSION = 9
# onnxruntime maps weights into memory, and Windows maps only at multiples of this.
_MAPPING_STEP = 64 * 1024


class Builder:
    """A graph under construction. Its methods take and return the names of values."""

    def __init__(self, weights: BinaryIO) -> None:
        self.graph = onnx.GraphProto(name="graph")
        self._weights = weights

    def input(self, name: str, dtype: int, shape: Shape) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name: str, value: str, shape: Shape) -> None:
        self.graph.node.append(helper.make_node("Identity", [value], [name]))
        self.graph.output.append(helper.make_tensor_value_info(name, FLOAT, shape))

    def op(self, kind: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        name = f"{kind}_{len(self.graph.node)}"
        node = helper.make_node(kind, inputs, [name], name=name, domain=domain, **attributes)
        self.graph.node.append(node)
        return name

    def constant(self, value: ArrayLike, dtype: type[np.generic] = np.int64) -> str:
        name = f"constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, array: NDArray[Any]) -> str:
        array = np.ascontiguousarray(array, "<f4")
        if array.nbytes < _MAPPING_STEP:
            return self.constant(array, np.float32)
        offset = self._weights.seek(-self._weights.tell() % _MAPPING_STEP, os.SEEK_CUR)
        self._weights.write(array.data)
        tensor = self.graph.initializer.add(
            name=f"weight_{offset}",
            dims=array.shape,
            data_type=FLOAT,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        place = {
            "location": Path(self._weights.name).name,
            "offset": offset,
            "length": array.nbytes,
        }
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return str(tensor.name)

    def reshape(self, value: str, *shape: int) -> str:
        """Add a Reshape node. A size of 0 keeps that axis as it is."""
        return self.op("Reshape", value, self.constant(shape))

    def transpose(self, value: str, *order: int) -> str:
        return self.op("Transpose", value, perm=order)

    def unsqueeze(self, value: str, *axes: int) -> str:
        return self.op("Unsqueeze", value, self.constant(axes))


@contextlib.contextmanager
def building(path: Path) -> Iterator[Builder]:
    with path.with_suffix(".weights").open("wb") as weights, path.open("wb") as graph:
        builder = Builder(weights)
        yield builder
        opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
        model = helper.make_model(builder.graph, opset_imports=opsets, ir_version=_IR_VERSION)
        graph.write(model.SerializeToString())
        for file in (weights, graph):
            file.flush()
            os.fsync(file.fileno())
