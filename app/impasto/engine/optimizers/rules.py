"""The optimizers that can update each tensor by itself."""

from collections.abc import Sequence
from typing import Protocol

import torch

from impasto.engine.optimizers.adafactor import Adafactor
from impasto.engine.optimizers.adamw import AdamW
from impasto.engine.optimizers.adamw8bit import AdamW8bit
from impasto.engine.optimizers.lion import Lion
from impasto.engine.tensors import Tensors
from impasto.settings.schema import TrainSettings
from impasto_system.errors import Refused


class Rule(Protocol):
    """Works in place and never waits for the device, so a step can be captured and compiled."""

    def new_state(self, shape: Sequence[int], device: torch.device) -> Tensors: ...

    def step(
        self, weight: torch.Tensor, gradient: torch.Tensor, state: Tensors, rate: torch.Tensor
    ) -> None:
        """`weight` and `gradient` are fp32, and `gradient` is used up as scratch space."""


def rule_for(settings: TrainSettings) -> Rule:
    match settings.optimizer:
        case "adamw":
            return AdamW(settings.beta1, settings.beta2, settings.weight_decay)
        case "adamw8bit":
            return AdamW8bit(settings.beta1, settings.beta2, settings.weight_decay)
        case "adafactor":
            return Adafactor(settings.weight_decay)
        case "lion":
            return Lion(settings.beta1, settings.beta2, settings.weight_decay)
        case "prodigy" | "schedule_free":
            raise Refused(
                f"The {settings.optimizer} optimizer cannot update a model tensor by tensor.",
                "Set train.optimizer to adafactor, adamw8bit, adamw or lion.",
            )
