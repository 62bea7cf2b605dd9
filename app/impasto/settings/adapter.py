"""The `adapter` and `embedding` tables of the settings: the shape of what is trained."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, TypeAdapter, ValidationError

from impasto.settings.values import FilePath, Listed, Number, Pattern, Table, Whole, fixed, setting

MAX_RANK = 1024
# The kinds of layer that a family's spec may offer beyond its usual ones.
ExtraLayers = Literal[
    "convolution", "time embedding", "modulation", "text fusion", "refiner", "input/output"
]
_MOST_RATE_FACTOR = 100
_BLOCK_RATE = TypeAdapter(tuple[Pattern, Number])


def split_block_rate(entry: str) -> tuple[str, float]:
    """Read an entry of `adapter.block_rates` as its regex and its factor."""
    pattern, _, factor = (part.strip() for part in entry.rpartition("="))
    try:
        pattern, number = _BLOCK_RATE.validate_python((pattern, factor))
        if pattern and 0 <= number <= _MOST_RATE_FACTOR:
            return pattern, number
    except ValidationError:
        pass
    form = f"a regex and a factor from 0 to {_MOST_RATE_FACTOR}"
    raise ValueError(f"should be {form}, like up_blocks=0.5")


def _block_rate(entry: str) -> str:
    split_block_rate(entry)
    return entry


def _dropout(label: str, explanation: str, aliases: str) -> Any:
    return setting(0.0, label, explanation, aliases, ge=0, le=0.9)


class AdapterSettings(Table):
    rank: Whole | None = fixed(
        None,
        "Rank",
        "The network dim. Higher holds more detail, in a larger file.",
        aliases="network_dim dimension lora_rank linear",
        ge=1,
        le=MAX_RANK,
    )
    alpha: Number | None = fixed(
        None,
        "Alpha",
        "The adapter is scaled by alpha / rank. Equal to the rank unless set.",
        aliases="network_alpha lora_alpha linear_alpha",
        gt=0,
    )
    conv_rank: Whole | None = fixed(
        None,
        "Convolution rank",
        "LoCon: also adapt the UNet's 3x3 convolutions, at this rank. They hold style and texture.",
        aliases="conv_dim network_args locon c3lier",
        ge=1,
        le=MAX_RANK,
    )
    conv_alpha: Number | None = fixed(
        None,
        "Convolution alpha",
        "The alpha of those convolutions. Equal to their rank unless set.",
        aliases="network_args locon",
        gt=0,
    )
    extra_layers: Listed[ExtraLayers] = fixed(
        (),
        "Further layers",
        "Kinds of layer to adapt besides the usual ones, where the model has them: convolution, "
        "time embedding, modulation, text fusion, refiner, input/output.",
        aliases="network_args preset adaln",
    )
    layers: Literal["usual", "attention", "feed_forward"] = fixed(
        "usual",
        "Layers",
        "Which of the model's usual layers (target modules) get the adapter.",
        aliases="network_args layer_preset attn mlp",
    )
    include: Listed[Pattern] = fixed(
        (),
        "Only these layers",
        "Train only layers whose names hold one of these regexes.",
        aliases="network_args layer_filter only_if_contains blocks",
    )
    exclude: Listed[Pattern] = fixed(
        (),
        "Not these layers",
        "Leave out layers whose names hold one of these regexes.",
        aliases="network_args layer_filter ignore_if_contains blocks",
    )
    factor: Whole | None = fixed(
        None,
        "LoKr factor",
        "LoKr: the most rows of its small factor. Lower makes a larger adapter.",
        aliases="network_args lycoris",
        ge=2,
    )
    start: FilePath | None = fixed(
        None,
        "Start from a LoRA",
        "A LoRA or other adapter file to continue training from.",
        aliases="network_weights resume",
    )
    dropout: Number = _dropout(
        "Network dropout",
        "Against overfitting: the share of a LoRA's inner values that a step leaves out.",
        "network_dropout dropout_probability neuron",
    )
    rank_dropout: Number = _dropout(
        "Rank dropout",
        "The share of a LoRA's ranks that each picture goes without. For LoHa and LoKr, of the "
        "output channels.",
        "network_args",
    )
    module_dropout: Number = _dropout(
        "Module dropout", "The share of the adapted layers that a batch leaves out.", "network_args"
    )
    max_norm: Number = setting(
        0.0,
        "Max norm",
        "Each step scales down any layer whose change has a larger norm. 1 is usual; 0 is off.",
        aliases="scale_weight_norms",
        ge=0,
    )
    loraplus_ratio: Number = fixed(
        1.0,
        "LoRA+ ratio",
        "LoRA+: the up matrices learn this many times as fast. Its authors suggest 16; 1 is off.",
        aliases="loraplus_lr_ratio loraplus_unet_lr_ratio network_args",
        gt=0,
        le=_MOST_RATE_FACTOR,
    )
    text_loraplus_ratio: Number | None = fixed(
        None,
        "Text encoder LoRA+ ratio",
        "The LoRA+ ratio of the text encoders. The same as the denoiser's unless set.",
        aliases="loraplus_text_encoder_lr_ratio network_args",
        gt=0,
        le=_MOST_RATE_FACTOR,
    )
    block_rates: Listed[Annotated[str, AfterValidator(_block_rate)]] = fixed(
        (),
        "Learning rates by block",
        "Entries like up_blocks=0.5: a factor on the learning rate of the denoiser's layers whose "
        "names hold that regex. The last that matches counts, and 0 leaves the layers out.",
        aliases="down_lr_weight mid_lr_weight up_lr_weight network_reg_lrs network_args lbw",
    )

    @property
    def has_dropout(self) -> bool:
        return bool(self.dropout or self.rank_dropout or self.module_dropout)


class EmbeddingSettings(Table):
    tokens: Whole = fixed(
        4,
        "Embedding tokens",
        "Textual inversion: vectors learned for the trigger.",
        aliases="num_vectors_per_token token_count",
        ge=1,
        le=32,
    )
    start: str = fixed(
        "",
        "Starting words",
        "Words whose meaning the vectors start from, such as 'dog'.",
        aliases="init_word initial_embedding_text",
    )
