"""The rules for one tensor, applied to a flat buffer in few kernels."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.optim.adamw import adamw

from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.optimizers.adafactor import Adafactor
from impasto.engine.optimizers.adamw import EPSILON, AdamW
from impasto.engine.optimizers.rules import rule_for
from impasto.engine.optimizers.stepper import Stepper, decays
from impasto.engine.tensors import Tensors
from impasto.settings.schema import TrainSettings


class FusedAdamW(Stepper):
    """torch's own kernel."""

    def __init__(self, weights: FlatWeights, settings: TrainSettings) -> None:
        super().__init__(weights, settings)
        self._rule = AdamW(settings.beta1, settings.beta2, settings.weight_decay)
        self.state = self._rule.new_state(self._master.shape, self._master.device)

    def step(self, rate: torch.Tensor, skipped: torch.Tensor) -> None:
        # Only there does the kernel skip a step by itself.
        if self._master.device.type in ("cuda", "cpu"):
            self._move(rate, skipped.float())
        elif not skipped:
            self._move(rate)

    def _move(self, rate: torch.Tensor, skipped: torch.Tensor | None = None) -> None:
        # Each call counts the step, which is to be counted once.
        steps = [self.state["step"], *(self.state["step"].clone() for _ in self._spans[1:])]
        for (span, factor, decay), step in zip(self._spans, steps, strict=True):
            adamw(
                params=[self._master[span]],
                grads=[self._gradient[span]],
                exp_avgs=[self.state["exp_avg"][span]],
                exp_avg_sqs=[self.state["exp_avg_sq"][span]],
                max_exp_avg_sqs=[],
                state_steps=[step],
                capturable=self._master.is_cuda,
                fused=True,
                found_inf=skipped,
                amsgrad=False,
                beta1=self._rule.beta1,
                beta2=self._rule.beta2,
                lr=rate * factor,
                weight_decay=decay,
                eps=EPSILON,
                maximize=False,
            )


class BySpan(Stepper):
    """For a rule that does not care where one weight ends and the next begins."""

    def __init__(self, weights: FlatWeights, settings: TrainSettings) -> None:
        super().__init__(weights, settings)
        self._rules = [
            rule_for(settings.model_copy(update={"weight_decay": span.weight_decay}))
            for span in self._spans
        ]
        self._states = [
            rule.new_state(self._master[span.place].shape, self._master.device)
            for rule, span in zip(self._rules, self._spans, strict=True)
        ]
        self.state = _numbered(self._states)

    def _move(self, rate: torch.Tensor) -> None:
        for (span, factor, _), rule, state in zip(
            self._spans, self._rules, self._states, strict=True
        ):
            rule.step(self._master[span], self._gradient[span], state, rate * factor)


class StackedAdafactor(Stepper):
    """Thousands of matrices come in a dozen shapes, and those of one shape step together."""

    def __init__(self, weights: FlatWeights, settings: TrainSettings) -> None:
        super().__init__(weights, settings)
        self._rules = {
            is_decayed: Adafactor(settings.weight_decay * is_decayed, stacked=True)
            for is_decayed in (True, False)
        }
        self._weights, self._gradients = weights.split(self._master), weights.split(self._gradient)
        self._stacks: dict[tuple[torch.Size, float, bool], list[str]] = defaultdict(list)
        for name, view in self._weights.items():
            self._stacks[view.shape, weights.rate_factors[name], decays(name, settings)].append(
                name
            )
        self._states = [
            self._rules[decayed].new_state((len(names), *shape), self._master.device)
            for (shape, _, decayed), names in self._stacks.items()
        ]
        self.state = _numbered(self._states)

    def _move(self, rate: torch.Tensor) -> None:
        for ((_, factor, decayed), names), state in zip(
            self._stacks.items(), self._states, strict=True
        ):
            views = [self._weights[name] for name in names]
            stack = torch.stack(views)
            gradient = torch.stack([self._gradients[name] for name in names])
            self._rules[decayed].step(stack, gradient, state, rate * factor)
            torch._foreach_copy_(views, stack.unbind())


def _numbered(states: Sequence[Tensors]) -> Tensors:
    return {
        f"{number}.{name}": value
        for number, state in enumerate(states)
        for name, value in state.items()
    }
