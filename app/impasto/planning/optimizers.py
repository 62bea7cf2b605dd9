"""The facts about each optimizer that planning needs. `engine.optimizers` has the code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from impasto.settings.schema import OptimizerName, Settings, TrainSettings


@dataclass(frozen=True)
class OptimizerFacts:
    # Bytes of state per trained weight.
    state_bytes: float
    # The default learning rate, given the recipe's for AdamW.
    rate: Callable[[float], float] = lambda adamw: adamw
    # Keys of the `train` table that it does not read.
    ignores: tuple[str, ...] = ()
    # Settings that cannot work with it, and why, worded to follow its name.
    refuses: Mapping[str, str] = field(default_factory=dict)
    # Temporary bytes per adapter weight during an update.
    scratch_bytes: float = 0
    # Whether it can update one tensor at a time, as a full fine-tune does.
    by_tensor: bool = True
    # Whether its result is an average, and not the weights being trained.
    averages: bool = False


OPTIMIZERS: Mapping[OptimizerName, OptimizerFacts] = {
    "adamw": OptimizerFacts(8),
    "adamw8bit": OptimizerFacts(2 + 8 / 256, scratch_bytes=14),
    # Four bytes per row and column: 0.26 per weight at rank 16, and almost none for a full model.
    "adafactor": OptimizerFacts(0.26, ignores=("beta1", "beta2"), scratch_bytes=13),
    # Momentum, and twice Adafactor's rows and columns. Its first steps are over ten times AdamW's.
    "came": OptimizerFacts(4.51, lambda adamw: adamw / 10, scratch_bytes=17),
    # Its steps are larger than AdamW's.
    "lion": OptimizerFacts(4, lambda adamw: adamw / 5, scratch_bytes=8),
    # Prodigy finds its own learning rate, and the setting only multiplies that.
    "prodigy": OptimizerFacts(
        16,
        lambda _: 1.0,
        scratch_bytes=28,
        by_tensor=False,
        refuses=dict.fromkeys(
            ("adapter.loraplus_ratio", "adapter.text_loraplus_ratio"),
            "which finds one rate for all weights",
        ),
    ),
    "schedule_free": OptimizerFacts(
        8,
        lambda adamw: adamw * 3,
        scratch_bytes=16,
        by_tensor=False,
        averages=True,
        refuses={"adapter.max_norm": "whose result is an average that the limit does not reach"},
    ),
}


def result_is_average(train: TrainSettings) -> bool:
    """Whether the exported weights differ from those being trained, so that both are stored."""
    return bool(train.ema) or OPTIMIZERS[train.optimizer].averages


def state_bytes(train: TrainSettings) -> float:
    """Return the VRAM for each trained weight, beside the weight and its gradient."""
    return OPTIMIZERS[train.optimizer].state_bytes + (4 if train.ema else 0)


def scratch_bytes(settings: Settings) -> float:
    """Return the temporary VRAM for each adapter weight during an update."""
    # The max-norm limit copies the weights, after the optimizer has freed its own copies.
    limiting = 4 if settings.adapter.max_norm else 0
    return max(OPTIMIZERS[settings.train.optimizer].scratch_bytes, limiting)


def stored_bytes(train: TrainSettings) -> float:
    """Return the size of a checkpoint's optimizer file, for each trained weight."""
    return state_bytes(train) + (4 if result_is_average(train) else 0)
