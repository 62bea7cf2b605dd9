"""Builds SmolVLM's three ONNX graphs, with the same names and interfaces as the published ones."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.captioning.convert.builder import BOOL, CONTRIB, FLOAT, INT64, Builder, building
from impasto.captioning.models import PROSE_GRAPHS, DamagedModel, WrongModel, read_prose_config
from impasto.models.tensors import read_header
from impasto_system.errors import Refused

_VISION, _TEXT = "model.vision_model", "model.text_model"
Config = dict[str, Any]


class _Weights:
    """A model's tensors, each read as fp32 when it is needed."""

    def __init__(self, path: Path, report: Callable[[int, int], None]) -> None:
        try:
            header = read_header(path)
        except Refused as error:
            raise DamagedModel(path) from error
        if not header.is_whole:
            raise DamagedModel(path)
        self.tensors, self._report, self._read = header.weights(), report, 0

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        self._read += 1
        self._report(self._read, len(self.tensors))
        return self.tensors[name].values()


def write_graphs(source: Path, folder: Path, report: Callable[[int, int], None]) -> None:
    config, weights = read_prose_config(source), _Weights(source / "model.safetensors", report)
    vision, embed, decoder = (folder / name for name in PROSE_GRAPHS)
    try:
        with building(vision) as graph:
            _Vision(graph, weights, config["vision_config"]).build(config["scale_factor"])
        with building(embed) as graph:
            table = weights[f"{_TEXT}.embed_tokens.weight"]
            tokens = graph.input("input_ids", INT64, ["batch", "new"])
            rows = graph.op("Gather", graph.weight(table), tokens)
            graph.output("inputs_embeds", rows, ["batch", "new", table.shape[1]])
        with building(decoder) as graph:
            _Decoder(graph, weights, config["text_config"]).build()
    except KeyError as error:
        raise WrongModel(source, "prose", f"it lacks {error.args[0]}") from error


@dataclass
class _Network:
    graph: Builder
    weights: _Weights
    config: Config

    def weight(self, name: str) -> str:
        return self.graph.weight(self.weights[name])

    def linear(self, x: str, name: str) -> str:
        x = self.graph.op("MatMul", x, self.graph.weight(self.weights[f"{name}.weight"].T))
        has_bias = f"{name}.bias" in self.weights.tensors
        return self.graph.op("Add", x, self.weight(f"{name}.bias")) if has_bias else x


class _Vision(_Network):
    """SigLIP, and the projection of its patches to tokens."""

    def build(self, fold: int) -> None:
        graph, side, patch = self.graph, self.config["image_size"], self.config["patch_size"]
        x = graph.input("pixel_values", FLOAT, ["batch", "tiles", 3, side, side])
        # Pictures are stretched to fill the tile, so this is always all true.
        graph.input("pixel_attention_mask", BOOL, ["batch", "tiles", side, side])
        x = graph.op(
            "Conv",
            graph.reshape(x, -1, 3, side, side),
            self.weight(f"{_VISION}.embeddings.patch_embedding.weight"),
            self.weight(f"{_VISION}.embeddings.patch_embedding.bias"),
            strides=[patch, patch],
        )
        x = graph.transpose(graph.reshape(x, 0, 0, -1), 0, 2, 1)
        x = graph.op("Add", x, self.weight(f"{_VISION}.embeddings.position_embedding.weight"))
        for number in range(self.config["num_hidden_layers"]):
            x = self._layer(x, f"{_VISION}.encoder.layers.{number}")
        x = self._norm(x, f"{_VISION}.post_layernorm")

        # Pixel shuffle: each square of fold x fold patches becomes one token.
        across = side // patch // fold
        x = graph.reshape(x, 0, across, fold, across, -1)
        x = graph.reshape(graph.transpose(x, 0, 1, 3, 2, 4), 0, across**2, -1)
        x = self.linear(x, "model.connector.modality_projection.proj")
        graph.output("image_features", x, ["all_tiles", across**2, "width"])

    def _layer(self, x: str, name: str) -> str:
        graph, heads = self.graph, self.config["num_attention_heads"]
        normed = self._norm(x, f"{name}.layer_norm1")
        parts = [self.linear(normed, f"{name}.self_attn.{part}_proj") for part in "qkv"]
        mixed = graph.op("MultiHeadAttention", *parts, domain=CONTRIB, num_heads=heads)
        x = graph.op("Add", x, self.linear(mixed, f"{name}.self_attn.out_proj"))
        hidden = self.linear(self._norm(x, f"{name}.layer_norm2"), f"{name}.mlp.fc1")
        hidden = graph.op("Gelu", hidden, approximate="tanh")
        return graph.op("Add", x, self.linear(hidden, f"{name}.mlp.fc2"))

    def _norm(self, x: str, name: str) -> str:
        scale, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        epsilon = self.config["layer_norm_eps"]
        return self.graph.op("LayerNormalization", x, scale, bias, epsilon=epsilon)


class _Decoder(_Network):
    """Llama with a KV cache. It outputs logits for the last position only."""

    def build(self) -> None:
        graph, config = self.graph, self.config
        x = graph.input("inputs_embeds", FLOAT, ["batch", "new", config["hidden_size"]])
        attended = graph.input("attention_mask", INT64, ["batch", "all"])
        self._positions = graph.input("position_ids", INT64, ["batch", "new"])
        self._bias = self._causal_bias(attended)
        self._rope = self._rope_tables()
        caches: dict[str, str] = {}
        for number in range(config["num_hidden_layers"]):
            name = f"{_TEXT}.layers.{number}"
            normed = self._norm(x, f"{name}.input_layernorm")
            mixed, key, value = self._attention(normed, f"{name}.self_attn", number)
            caches |= {f"present.{number}.key": key, f"present.{number}.value": value}
            x = graph.op("Add", x, mixed)
            normed = self._norm(x, f"{name}.post_attention_layernorm")
            x = graph.op("Add", x, self._mlp(normed, f"{name}.mlp"))
        last = self._norm(graph.op("Gather", x, graph.constant([-1]), axis=1), f"{_TEXT}.norm")
        head = "lm_head" if "lm_head.weight" in self.weights.tensors else f"{_TEXT}.embed_tokens"
        graph.output("logits", self.linear(last, head), ["batch", 1, config["vocab_size"]])
        for name, cache in caches.items():
            graph.output(name, cache, self._cache_shape("all"))

    def _cache_shape(self, length: str) -> list[int | str]:
        return ["batch", self.config["num_key_value_heads"], length, self.config["head_dim"]]

    def _causal_bias(self, attended: str) -> str:
        """Build the [batch, 1, 1, new, all] causal attention bias: 0 where allowed, else -1e30."""
        graph = self.graph
        counts = graph.op("CumSum", attended, graph.constant(1))
        positions = graph.unsqueeze(graph.op("Sub", counts, graph.constant(1)), 1, 2, 3)
        earlier = graph.op("LessOrEqual", positions, graph.unsqueeze(self._positions, 1, 2, 4))
        is_token = graph.unsqueeze(graph.op("Cast", attended, to=BOOL), 1, 2, 3)
        zero, low = (graph.constant(number, np.float32) for number in (0, -1e30))
        return graph.op("Where", graph.op("And", earlier, is_token), zero, low)

    def _rope_tables(self) -> list[str]:
        size = self.config["head_dim"]
        base = self.config.get("rope_theta") or self.config["rope_parameters"]["rope_theta"]
        positions = np.arange(self.config["max_position_embeddings"])
        angles = np.outer(positions, base ** -(np.arange(0, size, 2) / size))
        return [self.graph.weight(wave(angles)) for wave in (np.cos, np.sin)]

    def _attention(self, x: str, name: str, number: int) -> tuple[str, str, str]:
        graph, size = self.graph, self.config["head_dim"]
        groups = self.config["num_key_value_heads"]
        query, key, value = (self._heads(x, f"{name}.{part}_proj") for part in "qkv")
        query, key = (
            graph.op("RotaryEmbedding", part, self._positions, *self._rope, domain=CONTRIB)
            for part in (query, key)
        )
        key, value = self._cached(key, f"{number}.key"), self._cached(value, f"{number}.value")

        # Grouped-query attention: a group's queries get their own axis, so K and V are not copied.
        sharing = self.config["num_attention_heads"] // groups
        query = graph.reshape(query, 0, groups, sharing, -1, size)
        scores = graph.op("MatMul", query, graph.transpose(graph.unsqueeze(key, 2), 0, 1, 2, 4, 3))
        scores = graph.op("Mul", scores, graph.constant(size**-0.5, np.float32))
        shares = graph.op("Softmax", graph.op("Add", scores, self._bias))
        mixed = graph.op("MatMul", shares, graph.unsqueeze(value, 2))
        mixed = graph.reshape(graph.transpose(mixed, 0, 3, 1, 2, 4), 0, 0, -1)
        return self.linear(mixed, f"{name}.o_proj"), key, value

    def _heads(self, x: str, name: str) -> str:
        x = self.graph.reshape(self.linear(x, name), 0, 0, -1, self.config["head_dim"])
        return self.graph.transpose(x, 0, 2, 1, 3)

    def _cached(self, new: str, name: str) -> str:
        past = self.graph.input(f"past_key_values.{name}", FLOAT, self._cache_shape("past"))
        return self.graph.op("Concat", past, new, axis=2)

    def _mlp(self, x: str, name: str) -> str:
        graph = self.graph
        gate = self.linear(x, f"{name}.gate_proj")
        gate = graph.op("Mul", gate, graph.op("Sigmoid", gate))
        hidden = graph.op("Mul", gate, self.linear(x, f"{name}.up_proj"))
        return self.linear(hidden, f"{name}.down_proj")

    def _norm(self, x: str, name: str) -> str:
        """Add an RMS norm, which onnxruntime calls a simplified layer norm."""
        scale, epsilon = self.weight(f"{name}.weight"), self.config["rms_norm_eps"]
        return self.graph.op("SimplifiedLayerNormalization", x, scale, epsilon=epsilon, axis=-1)
