"""A plain diffusers + peft LoRA step, to set beside `impasto bench`.

    python benchmarks/baseline.py --family sdxl [--batch-size 4] [--size tiny]

It follows diffusers' training examples: a bf16 model, fp32 adapters under autocast, gradient
checkpointing, clipping and AdamW. It has the same random weights and adapted layers as
`impasto bench`, but its inputs wait on the device: it loads no data and writes no log.
"""

import argparse
import functools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
from torch.utils.checkpoint import checkpoint

from impasto.engine.device.attention import use_attention
from impasto.engine.families import family_for
from impasto.engine.loading.loader import load
from impasto.engine.probe.inputs import nominal_settings, random_batch
from impasto.engine.tensors import to_device
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec

WARM_UP_STEPS = 2


def measure(
    name: str, size: str, batch_size: int, side: int | None, rank: int = 16, steps: int = 8
) -> dict[str, Any]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # On torch 2.11 cuDNN's attention crashes in FLUX.1's backward pass. This mends it at no cost.
    use_attention("cudnn")
    with tempfile.TemporaryDirectory() as folder:
        spec = family_spec(name)
        family = family_for(write_random_model(spec, size, Path(folder)), nominal_settings())
        model = load(family.model, family.components.denoiser, device, torch.bfloat16)
        usual = spec.recipe.get("data", {})
        side, frames = side or usual["resolution"], usual.get("frames", 1)
        batch = to_device(random_batch(family, side, torch.bfloat16, frames, batch_size), device)
        # The family reads its configs at its first prediction.
        with torch.no_grad():
            family.predict(model, batch)
    layers = "|".join(family.adapter_targets(model))
    model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers))
    # As diffusers does it, and also for the families whose forward pass is our own.
    for block in model.modules():
        if type(block).__name__ in family.block_classes:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    optimizer = torch.optim.AdamW(trained, lr=1e-4)

    times = []
    for _ in range(WARM_UP_STEPS + steps):
        with torch.autocast(device.type, torch.bfloat16):
            prediction = family.predict(model, batch)
        loss = torch.nn.functional.mse_loss(prediction.float(), batch["target"])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter())
    on_gpu = device.type == "cuda"
    return {
        "family": name,
        "batch_size": batch_size,
        "ms_per_step": round(1000 * (times[-1] - times[WARM_UP_STEPS - 1]) / steps, 2),
        "peak_gib": round(torch.cuda.max_memory_reserved() / 2**30, 2) if on_gpu else None,
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", required=True)
    parser.add_argument("--size", choices=["tiny", "full"], default="full")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--resolution", type=int, help="the recipe's, unless given")
    asked = parser.parse_args()
    print(json.dumps(measure(asked.family, asked.size, asked.batch_size, asked.resolution)))


if __name__ == "__main__":
    main()
