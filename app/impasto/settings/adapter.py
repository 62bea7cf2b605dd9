"""The `adapter` and `embedding` tables of the settings: the shape of what is trained."""

from typing import Literal

from impasto.settings.values import FilePath, Listed, Number, Pattern, Table, Whole, fixed

MAX_RANK = 1024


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
    layers: Literal["usual", "attention", "feed_forward"] = fixed(
        "usual",
        "Layers",
        "Which of the model's usual layers (target modules) get the adapter.",
        aliases="network_args layer_preset attn mlp",
    )
    include: Listed[Pattern] = fixed(
        (),
        "Only these layers",
        "Adapt only layers whose names hold one of these regexes.",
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
