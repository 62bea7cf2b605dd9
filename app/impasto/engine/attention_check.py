"""Tries an attention kernel in a few real blocks of a family. The probe runs it in a child.

A kernel can pass on plain tensors and still crash on a model's shapes and strides, as cuDNN's
backward pass does in FLUX.1 on torch 2.11.
"""

import tempfile
from pathlib import Path

import torch

from impasto.catalog.families import family_spec
from impasto.catalog.plan import Plan
from impasto.catalog.standin import write_standin
from impasto.engine.apply_policy import DTYPES, apply_policy
from impasto.engine.assembly import load_denoiser
from impasto.engine.families import family_for
from impasto.engine.memory.attention import use_attention
from impasto.engine.tensors import to_device
from impasto.engine.trial import random_batch
from impasto.settings.layers import build_settings
from impasto_backends.policy import AttentionKernel, Dtype, Policy
from impasto_common.progress import SILENT

_REFERENCE_SIDE = 256
_LEAST_COSINE = 0.98


def check(
    policy: Policy, family: str, kernel: AttentionKernel, side: int, precision: Dtype | None
) -> None:
    spec = family_spec(family)
    settings = build_settings({"adapter": {"rank": 16, "alpha": 16}})
    plan = Plan(precision=precision or policy.dtypes[0], attention=kernel, recompute=1, graph=False)
    dtype = DTYPES[plan.precision]
    with tempfile.TemporaryDirectory() as folder:
        subject = family_for(write_standin(spec, "shallow", Path(folder)), settings)
        device = apply_policy(policy, kernel)
        use_attention(kernel)
        denoiser = load_denoiser(subject, plan, device, SILENT)

        def gradient(side: int, is_padded: bool = False) -> torch.Tensor:
            batch = random_batch(subject, side, dtype)
            # This keeps fp16 gradients from underflowing.
            batch["weight"] *= 256
            if is_padded and "text" in batch:
                length = batch["text"].shape[1]
                batch["text_mask"] = (torch.arange(length) < length - 1)[None]
            denoiser.adapter.gradient.zero_()
            denoiser.adapter.add_gradient_of(denoiser.loss(to_device(batch, device)))
            return denoiser.adapter.gradient.to("cpu", copy=True).double()

        if not all(gradient(side, is_padded).isfinite().all() for is_padded in (False, True)):
            raise ArithmeticError("its gradients are not finite")
        # Plain attention at the full size may not fit, so the numbers are compared at a small one.
        fused = gradient(min(side, _REFERENCE_SIDE))
        apply_policy(policy, "math")
        use_attention("math")
        cosine = torch.cosine_similarity(fused, gradient(min(side, _REFERENCE_SIDE)), dim=0)
        if not cosine > _LEAST_COSINE:
            raise ArithmeticError(f"its gradients are wrong (cosine {cosine:.3f})")
