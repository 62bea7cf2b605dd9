"""Times recognising a library of checkpoints, and measures the RAM that using one takes.

    python benchmarks/models.py [--count 200] [--family sdxl] [--fp8] [--device cuda]
                                [--precision fp32]

The checkpoints have the published architecture's true header. Their weights are holes in sparse
files, so the folder takes little space, but the merge writes a whole model. RAM is the growth of a
fresh process's peak, after its imports; it needs Linux.
"""

import argparse
import functools
import json
import math
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, get_args

import numpy as np
import safetensors.numpy

from impasto.adapters.merge import merge_adapter
from impasto.engine.probe.settings import nominal_settings
from impasto.models.inventory import take_inventory
from impasto.models.key_map import KeyMap
from impasto.models.layouts import layouts
from impasto.models.lookup import describe_model
from impasto.models.random_model import write_random_model
from impasto.models.single_file.writing import as_published, layout_of
from impasto.models.specs import family_spec
from impasto.models.tensors import TYPES, LazyTensor
from impasto_backends.policy import Dtype
from impasto_system.progress import SILENT


def write_library(family: str, folder: Path, count: int, is_fp8: bool = False) -> None:
    """And beside it a LoRA on every query."""
    from impasto.engine.loading.loader import empty_model

    model = write_random_model(family_spec(family), "full", folder.with_name("standin"))
    spec, header, end, adapter = model.spec, {}, 0, {}
    dtype = "F8_E4M3" if is_fp8 else "BF16"
    for component in (spec.components.denoiser, *layouts()[spec.name].bundled):
        keys = KeyMap(layout_of(spec, component), model.config(component))
        tensors = {
            keys.usual(name): LazyTensor("bfloat16", tuple(tensor.shape), lambda: np.zeros(0))
            for name, tensor in empty_model(model, component).state_dict().items()
        }
        prefix = spec.single_file.get(component, keys.layout.prefix)
        for name, tensor in as_published(keys, tensors).items():
            start, end = end, end + TYPES[dtype][1] * math.prod(tensor.shape)
            entry = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
            header[prefix + name] = entry
        for name, tensor in tensors.items():
            if name.endswith("to_q.weight") and component == spec.components.denoiser:
                (rows, columns), layer = tensor.shape, name.removesuffix(".weight")
                adapter[f"{layer}.lora_A.weight"] = np.ones((16, columns), np.float16)
                adapter[f"{layer}.lora_B.weight"] = np.ones((rows, 16), np.float16)
    safetensors.numpy.save_file(adapter, folder.with_name("adapter"))
    text = json.dumps(header).encode()
    folder.mkdir()
    for number in range(count):
        with (folder / f"{number}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)


def recognise(folder: Path) -> tuple[int, float, float]:
    start, cpu = time.perf_counter(), time.process_time()
    models = sum(entry.kind == "model" for entry in take_inventory([folder]))
    return models, time.perf_counter() - start, time.process_time() - cpu


def load_whole(file: Path, device_name: str = "cpu", precision: Dtype = "bf16") -> int:
    """By the plan that takes the most RAM."""
    import torch

    from impasto.engine.device.policy import DTYPES
    from impasto.engine.families import family_for
    from impasto.engine.loading.stored_dtypes import load_frozen
    from impasto.engine.training.build import load_module
    from impasto.planning.plan import Plan

    model, device = describe_model(str(file)), torch.device(device_name)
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
    merge_adapter(scratch / "adapter", str(file), scratch / "merged.safetensors")
    return _status("VmHWM") - before


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--family", default="sdxl")
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=get_args(Dtype), default="bf16")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["IMPASTO_HOME"] = str(Path(scratch, "home"))
        folder = Path(scratch, "checkpoints")
        apart(write_library, arguments.family, folder, arguments.count, arguments.fp8)
        models, seconds, cpu = apart(recognise, folder)
        print(f"Recognised {models} of {arguments.count} in {seconds:.2f} s ({cpu:.2f} s of CPU)")
        size = (file := folder / "0.safetensors").stat().st_size
        tasks = {
            "Loading, with all blocks in RAM": functools.partial(
                load_whole, file, arguments.device, arguments.precision
            ),
            "Merging a LoRA": functools.partial(merge, file),
        }
        for title, task in tasks.items():
            peak = apart(task)
            print(f"{title}: {peak / 2**30:.2f} GiB, {peak / size:.2f} of {size / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
