"""Describes pictures through transformers, with a leaner plan after an OOM or an overflow."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from transformers import GenerationConfig

from impasto.captioning.describing import Answer, Question
from impasto.captioning.fitting import BATCH_SIZE, Fit, fits
from impasto.captioning.models import Size
from impasto.captioning.routing import CPU, TORCH_GPU
from impasto.captioning.vision_language import LARGE_TYPES, VisionLanguageFiles
from impasto.engine.captioning.loading import load, size_of
from impasto.engine.captioning.prompts import Prompts
from impasto.engine.device.oom import is_oom
from impasto.engine.device.policy import DTYPES, apply_policy, require_chosen_gpu
from impasto.engine.device.replan import measure_device
from impasto.engine.loading.loader import release_memory
from impasto.machine.capabilities import Capabilities
from impasto.planning.hardware import Hardware
from impasto.planning.planner import DeviceBudget
from impasto.settings.schema import Settings
from impasto_backends.policy import Dtype, Policy
from impasto_backends.registry import get_backend
from impasto_system.errors import ImpastoError
from impasto_system.progress import Cancelled
from impasto_system.worker import Caller

# cuDNN plans its attention anew for each length, and so for each token.
_KERNELS = "flash", "efficient", "math"


class _Overflow(ArithmeticError):
    """The logits are not finite, as Qwen's can be in fp16."""


class TransformersDescriber:
    side, batch_size = 768, BATCH_SIZE

    def __init__(
        self,
        files: VisionLanguageFiles,
        title: str,
        budget: DeviceBudget,
        cpu_because: str,
        caller: Caller,
    ) -> None:
        self.title, self.is_small = title, files.config["model_type"] not in LARGE_TYPES
        self._files, self._caller, self._cpu_because = files, caller, cpu_because
        self._policy, self._device = budget.policy, apply_policy(budget.policy)
        self._prompts = Prompts.of(files)
        self.most_frames = self._prompts.most_frames
        self._plans = _plans(size_of(files), budget)
        self._model: Any = None

    def prepare(self, picture: Image.Image) -> Image.Image:
        return picture

    def describe(self, questions: Sequence[Question], most_tokens: int) -> list[Answer]:
        lack = "does not fit in the free memory", "Close other programs, or choose a smaller model."
        while self._plans:
            dtype, fit = self._plans[0]
            try:
                if self._model is None:
                    self._load(dtype, fit)
                return self._generate(questions, most_tokens)
            except _Overflow:
                lack = f"overflows in {dtype}", "Choose another model."
                self._plans = [plan for plan in self._plans if plan[0] != dtype]
            except RuntimeError as error:
                if not is_oom(error):
                    raise
                del self._plans[0]
            self._model = None
            release_memory(self._device)
        raise ImpastoError(f"{self.title} {lack[0]}.", lack[1])

    def _load(self, dtype: Dtype, fit: Fit) -> None:
        self._caller.progress("Loading the model")
        self._model = load(self._files, self._device, DTYPES[dtype], fit)
        provider = CPU if self._policy.device == "cpu" else TORCH_GPU
        self._caller.tell("routed", provider, self._route_line(dtype, fit))

    def _route_line(self, dtype: Dtype, fit: Fit) -> str:
        how = dtype if fit.weights == "full" else f"{dtype} with {fit.weights} weights"
        how += f" and {fit.stream:.0%} block swap, which is slow" if fit.stream else ""
        if (policy := self._policy).device == "cpu":
            return f"Running {self.title} on the CPU in {how}, because {self._cpu_because}."
        backend = get_backend(policy.backend or "cuda").title
        kernels = f"{policy.attention[0]} attention{'' if policy.cudnn else ' and no cuDNN'}"
        return f"Running {self.title} on the GPU in {how}, under {backend} with {kernels}."

    def _generate(self, questions: Sequence[Question], most_tokens: int) -> list[Answer]:
        model, ends = self._model, self._prompts.markers
        inputs = {
            name: value.to(self._device, model.dtype if value.is_floating_point() else None)
            for name, value in self._prompts.batch(questions).items()
        }
        settings = GenerationConfig(
            max_new_tokens=most_tokens,
            do_sample=False,
            eos_token_id=list(ends),
            pad_token_id=self._prompts.tokenizer.eos_token_id,
        )
        output = model.generate(
            **inputs, generation_config=settings, logits_processor=[self._check]
        )
        answers = []
        for row in output[:, inputs["input_ids"].shape[1] :].tolist():
            end = next((at for at, token in enumerate(row) if token in ends), None)
            answers.append(Answer(self._prompts.tokenizer.decode(row[:end]), end is None))
        return answers

    def _check(self, _tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._caller.cancelled.is_set():
            raise Cancelled
        if not scores.isfinite().all():
            raise _Overflow
        return scores


def measure(policy: Policy) -> DeviceBudget:
    """Start torch on the activated device, and measure what it has free."""
    require_chosen_gpu()
    kernels = tuple(kernel for kernel in policy.attention if kernel in _KERNELS)
    capabilities = Capabilities(policy=replace(policy, attention=kernels))
    return measure_device(capabilities, Hardware.in_use(), Settings())


def _plans(size: Size, budget: DeviceBudget) -> list[tuple[Dtype, Fit]]:
    """List the dtypes and placements that fit, the best first."""
    dtypes = budget.policy.dtypes
    # The CPU has no VRAM to run out of, and would spend longer dequantizing than computing.
    if math.isinf(budget.vram_gib):
        return [(each, Fit()) for each in dtypes if Fit().vram_gib(size, each) <= budget.ram_gib]
    return [
        (each, fit) for each in dtypes for fit in fits(size, each, budget.vram_gib, budget.ram_gib)
    ]
