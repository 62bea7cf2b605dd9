"""A layer's names: in diffusers, and in the files that trainers write."""

import functools
import re
import tomllib

from pydantic import BaseModel, ConfigDict

from impasto_resources import RESOURCES

_DENOISER = re.compile(
    r"lora_(unet|transformer)_|lycoris_"
    r"|(base_model\.model\.|model\.|pipe\.dit\.)?((transformer|unet|diffusion_model)\.)?"
)
_TEXT = re.compile(r"(?:lora_te(\d?)_|te(\d?)\.|text_encoder_?(\d?)\.)(.*)")
# ComfyUI's own names for text encoders, by the number that other trainers give them.
_COMFYUI_TEXT = re.compile(r"text_encoders\.(?:(\w+)\.)?transformer\.(.*)")
_SECOND_ENCODERS = ("clip_g", "t5xxl")
# kohya's form turns dots into underscores. These are the words that had their own.
_WORD = re.compile(
    r"(?:single_transformer_blocks|(?:transformer|down|up|input|output|double|single|joint)_blocks"
    r"|(?:mid|middle|x|context)_block|to_qkv_mlp_proj|to_add_out|add_[qkv]_proj"
    r"|to_(?:[qkv]|out|gate)|(?:[qkv]|out|output|time_emb)_proj|proj_(?:in|out|mlp)|[kv]_img"
    r"|(?:ff|norm1)_context|linear_(?:in|out)|feed_forward|(?:img|txt)_(?:attn|mlp|mod)"
    r"|(?:self|cross)_attn|text_model|adaLN_modulation|(?:noise|context)_refiner|conv_shortcut"
    r"|linear1_qkv|linear_[12]|(?:in|out|emb)_layers|(?:in|out)_layer|skip_connection|label_emb"
    r"|(?:img|txt|time|vector|guidance|conv)_in|(?:conv|norm)_out|final_layer|img_emb"
    r"|(?:all_x|[xty]|context|cap|timestep|text|guidance|time|image|condition)_embedder"
    r"|(?:time_text|time_guidance|time|pos|patch)_embed|(?:time|text|patch|add)_embedding"
    r"|(?:time|text)_projection|(?:time_mod|time|gate|up|down|in|o)_proj|wi_[01]|all_final_layer"
    r"|(?:layerwise|refiner)_blocks|text_fusion|llm_adapter|distilled_guidance_layer"
    r"|adaln_modulation(?:_self_attn|_cross_attn|_mlp)?"
    r"|double_stream_modulation_(?:img|txt)|single_stream_modulation"
    r")(?=_|$)|[^_]+"
)
# In the original SD1.5 and SDXL, each level of the UNet is this many numbered blocks.
_SLOTS = 3


class Naming(BaseModel):
    """A table of adapter_names.toml."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    known: str
    others: str = ""
    unshared: str = ""
    text: str = ""
    parts: dict[str, tuple[str, ...]] = {}
    blocks: dict[str, str] = {}
    layers: dict[str, tuple[str, ...]] = {}
    prefix: str = "transformer"
    original: bool = False
    # What a UNet's cross-attention takes in: all that tells SD1.5 from SDXL.
    text_width: int | None = None

    def knows(self, layer: str) -> bool:
        return bool(re.fullmatch(self.known, layer))

    def has(self, layer: str) -> bool:
        return self.knows(layer) or bool(re.fullmatch(self.others, layer))

    def knows_text(self, layer: str) -> bool:
        return bool(re.fullmatch(self.text, layer))

    def in_diffusers(self, name: str) -> list[str]:
        """Of a name from `plain_name`. A fused layer gives several, in the order of its rows."""
        if match := re.fullmatch(r"(input|output)_blocks\.(\d{1,4})\.1\.(.*)", name):
            is_down = match[1] == "input"
            level, place = divmod(int(match[2]) - is_down, _SLOTS)
            return [f"{'down' if is_down else 'up'}_blocks.{level}.attentions.{place}.{match[3]}"]
        if match := re.fullmatch(r"(\w+)\.(\d+)\.(.*)", name):
            stack, number, layer = match.groups()
            if (stack, number) == ("middle_block", "1"):
                return [f"mid_block.attentions.0.{layer}"]
            stack = self.blocks.get(stack, stack)
            layers = self.layers.get(layer) or self.parts.get(layer) or (layer,)
            return [f"{stack}.{number}.{each}" for each in layers]
        return [name]

    def in_export(self, layer: str) -> str:
        """Of a layer that it knows."""
        return f"{self.prefix}.{self._as_published(layer) if self.original else layer}"

    def _as_published(self, layer: str) -> str:
        if match := re.fullmatch(r"(down|up)_blocks\.(\d{1,4})\.attentions\.(\d)\.(.*)", layer):
            is_down = match[1] == "down"
            number = _SLOTS * int(match[2]) + int(match[3]) + is_down
            return f"{'input' if is_down else 'output'}_blocks.{number}.1.{match[4]}"
        if layer.startswith("mid_block."):
            return layer.replace("mid_block.attentions.0", "middle_block.1")
        stack, index, rest = layer.split(".", 2)
        stacks = {ours: theirs for theirs, ours in self.blocks.items()}
        layers = {ours[0]: theirs for theirs, ours in self.layers.items()}
        return f"{stacks.get(stack, stack)}.{index}.{layers.get(rest, rest)}"


@functools.cache
def namings() -> dict[str, Naming]:
    tables = tomllib.loads((RESOURCES / "adapter_names.toml").read_text(encoding="utf-8"))
    for table in tables.values():
        like = tables.get(table.pop("like", None), {})
        table |= {key: like.get(key, {}) | table.get(key, {}) for key in ("blocks", "layers")}
    return {family: Naming(**table) for family, table in tables.items()}


def plain_name(stored: str) -> str:
    """With dots and no prefix. A text encoder's layers begin `te1.`, `te2.` and so on."""
    if text := _COMFYUI_TEXT.fullmatch(stored):
        stored = f"te{2 if text[1] in _SECOND_ENCODERS else 1}.{text[2]}"
    if text := _TEXT.fullmatch(stored):
        # transformers has this part of the path in some versions and classes only.
        path = re.sub(r"^(text_model\.|(model\.)?(language_model\.)?)", "", _dotted(text[4]))
        return f"te{text[1] or text[2] or text[3] or 1}.{path}"
    # Anima's conditioner is a component of its own in diffusers.
    stored = re.sub(r"^text_conditioner\.", "llm_adapter.", stored)
    return _dotted(_DENOISER.sub("", stored, count=1))


def is_text_layer(name: str) -> bool:
    return bool(re.match(r"te\d\.", name))


def _dotted(name: str) -> str:
    return name if "." in name else ".".join(_WORD.findall(name))
