"""Times recognising a library of checkpoints, and measures the RAM that using one takes.

    python benchmarks/models.py [--count 200] [--family sdxl] [--stored-as fp8]
                                [--device cuda] [--precision fp32]

The checkpoints have the published architecture's true header. Their weights are holes in sparse
files, so the folder takes little space, but the merge writes a whole model. RAM is the growth of a
fresh process's peak, after its imports; it needs Linux.
"""

import json
import math
import os
import re
import sys
from pathlib import Path
from typing import get_args

import gguf
import numpy as np
import safetensors.numpy

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import in_new_process, parser_for, scratch_folder, timed
from impasto.adapters.merge import merge_adapter
from impasto.engine.probe.inputs import nominal_settings
from impasto.models.inventory import take_inventory
from impasto.models.key_map import KeyMap
from impasto.models.layouts import layouts
from impasto.models.lookup import describe_model
from impasto.models.quantized.gguf_file import ON_DEVICE
from impasto.models.random_model import write_random_model
from impasto.models.single_file.writing import as_published, layout_of
from impasto.models.specs import family_spec
from impasto.models.tensors import LazyTensor
from impasto.settings.schema import ModelSettings
from impasto_backends.policy import Dtype
from impasto_system.progress import SILENT

Shapes = dict[str, tuple[int, ...]]
DESCRIPTIONS = {
    "int8": {"format": "int8_tensorwise", "convrot": True},
    "nvfp4": {"format": "nvfp4"},
}


def write_library(family: str, folder: Path, count: int, stored_as: str) -> None:
    """Write `count` checkpoints, and beside their folder a LoRA on every query."""
    from impasto.engine.loading.loader import empty_model

    model = write_random_model(family_spec(family), "full", folder.with_name("random"))
    spec, adapter = model.spec, {}
    shapes: Shapes = {}
    for component in (spec.components.denoiser, *layouts()[spec.name].bundled):
        keys = KeyMap(layout_of(spec, component), model.config(component))
        tensors = {
            keys.usual(name): LazyTensor("bfloat16", tuple(tensor.shape), lambda: np.zeros(0))
            for name, tensor in empty_model(model, component).state_dict().items()
        }
        prefix = spec.single_file.get(component, keys.layout.prefix)
        shapes |= {prefix + name: t.shape for name, t in as_published(keys, tensors).items()}
        for name, tensor in tensors.items():
            if name.endswith("to_q.weight") and component == spec.components.denoiser:
                (rows, columns), layer = tensor.shape, name.removesuffix(".weight")
                adapter[f"{layer}.lora_A.weight"] = np.ones((16, columns), np.float16)
                adapter[f"{layer}.lora_B.weight"] = np.ones((rows, 16), np.float16)
    safetensors.numpy.save_file(adapter, folder.with_name("adapter"))
    folder.mkdir()
    for number in range(count):
        if stored_as in ON_DEVICE:
            write_gguf(folder / f"{number}.gguf", shapes, stored_as)
        else:
            write_safetensors(folder / f"{number}.safetensors", shapes, stored_as)


def write_safetensors(path: Path, shapes: Shapes, stored_as: str) -> None:
    entries, layers = {}, {}
    for name, shape in shapes.items():
        entries[name] = ("F8_E4M3", 1, shape) if stored_as == "fp8" else ("BF16", 2, shape)
        if stored_as in DESCRIPTIONS and _is_quantizable(name, shape):
            layers[name.removesuffix(".weight")], (rows, width) = DESCRIPTIONS[stored_as], shape
            entries[name], entries[f"{name}_scale"] = ("I8", 1, shape), ("F32", 4, (rows, 1))
            if stored_as == "nvfp4":
                entries[name] = ("U8", 1, (rows, width // 2))
                entries[f"{name}_scale"] = ("F8_E4M3", 1, (rows + -rows % 128, width // 16))
                entries[f"{name}_scale_2"] = ("F32", 4, ())
    header: dict[str, object] = {}
    if layers:
        header["__metadata__"] = {"_quantization_metadata": json.dumps({"layers": layers})}
    end = 0
    for name, (dtype, itemsize, shape) in entries.items():
        start, end = end, end + itemsize * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def write_gguf(path: Path, shapes: Shapes, stored_as: str) -> None:
    writer, end = gguf.GGUFWriter(path, "flux"), 0
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[stored_as if _is_quantizable(name, shape) else "F16"]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float16), size, kind)
        end += size + -size % writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + writer.data_alignment + end)


def _is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    return name.endswith(".weight") and len(shape) == 2 and shape[1] % 256 == 0


def recognise(folder: Path) -> int:
    return sum(entry.kind == "model" for entry in take_inventory([folder]))


def load_whole(file: Path, device_name: str, precision: Dtype) -> int:
    """Load a checkpoint by the plan that takes the most RAM, and return those bytes."""
    import torch

    from impasto.engine.device.policy import DTYPES
    from impasto.engine.families import family_for
    from impasto.engine.loading.loader import load_frozen
    from impasto.engine.training.build import load_module
    from impasto.planning.plan import Plan

    model, device = describe_model(str(file), ModelSettings()), torch.device(device_name)
    family = family_for(model, nominal_settings({"model": {"source": str(file)}}))
    plan = Plan(precision=precision, attention="math", recompute=1, graph=False, stream=1)
    others = [name for name, part in model.parts.items() if part.place == file]
    others.remove(model.spec.components.denoiser)
    # The driver takes its own RAM at the first use of the card.
    torch.ones(1, device=device).add_(1)
    before = _status("VmRSS")
    modules = [load_module(family, plan, device, SILENT)]
    modules += [load_frozen(model, name, device, DTYPES[precision]) for name in others]
    return _status("VmHWM") - before


def merge(file: Path) -> int:
    before, scratch = _status("VmRSS"), file.parent.parent
    merge_adapter(
        scratch / "adapter", str(file), scratch / "merged.safetensors", 1, overwrite=False
    )
    return _status("VmHWM") - before


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--family", default="sdxl")
    forms = ["bf16", "fp8", *DESCRIPTIONS, *sorted(ON_DEVICE)]
    parser.add_argument("--stored-as", choices=forms, default="bf16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=get_args(Dtype), default="bf16")
    arguments = parser.parse_args()
    with scratch_folder() as scratch:
        folder = scratch / "checkpoints"
        in_new_process(
            write_library, arguments.family, folder, arguments.count, arguments.stored_as
        )
        seconds, cpu, models = in_new_process(timed, recognise, folder)
        print(f"Recognised {models} of {arguments.count} in {seconds:.2f} s ({cpu:.2f} s of CPU)")
        size = (file := next(folder.glob("0.*"))).stat().st_size
        peaks = {
            "Loading, with all blocks in RAM": in_new_process(
                load_whole, file, arguments.device, arguments.precision
            ),
            "Merging a LoRA": in_new_process(merge, file),
        }
        for title, peak in peaks.items():
            print(f"{title}: {peak / 2**30:.2f} GiB, {peak / size:.2f} of {size / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
