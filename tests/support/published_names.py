"""The names in published encoders and VAEs, by rules that share nothing with our key map."""

import re

import numpy as np

_CAUSAL_RESNET = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
_VAE = {
    "conv_norm_out": "norm_out",
    "conv_shortcut": "nin_shortcut",
    r"down_blocks.(\d).resnets": r"down.\1.block",
    r"down_blocks.(\d).downsamplers.0": r"down.\1.downsample",
    r"up_blocks.(\d).resnets": lambda m: f"up.{3 - int(m[1])}.block",
    r"up_blocks.(\d).upsamplers.0": lambda m: f"up.{3 - int(m[1])}.upsample",
    r"mid_block.resnets.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    r"to_([qkv])": r"\1",
}
# Lightricks numbers each run of resnets and each resampler in turn.
_LTX_VAE = {
    r"down_blocks.(\d).(downsamplers.0.)?": lambda m: f"down_blocks.{2 * int(m[1]) + bool(m[2])}.",
    r"up_blocks.(\d).(upsamplers.0.)?": lambda m: f"up_blocks.{2 * int(m[1]) + 2 - bool(m[2])}.",
    "encoder.mid_block": "encoder.down_blocks.8",
    "decoder.mid_block": "decoder.up_blocks.0",
    "resnets": "res_blocks",
    r"latents_(\w+)": r"per_channel_statistics.\1-of-means",
}
# From what transformers saves, which differs between its classes and versions.
_CLIP = {r"^(?=embeddings|encoder|final_layer_norm)": "text_model."}
_QWEN3 = {r"^(?=embed_tokens|layers|norm)": "model."}
_ENCODERS = {
    "CLIPTextModel": _CLIP,
    "CLIPTextModelWithProjection": _CLIP,
    "CLIPVisionModelWithProjection": {},
    "T5EncoderModel": {},
    "UMT5EncoderModel": {},
    "Qwen3Model": _QWEN3,
    "Qwen3ForCausalLM": _QWEN3,
    "Qwen2_5_VLForConditionalGeneration": {r"^model\.language_": "", r"^model\.visual": "visual"},
    "Qwen3VLForConditionalGeneration": {r"^model\.language_": ""},
    "Gemma3ForConditionalGeneration": {
        r"^language_model\.": "",
        r"^vision_tower\.(vision_model\.)?": "vision_model.",
    },
    "Gemma4UnifiedForConditionalGeneration": {
        r"^model\.language_": "",
        r"^model\.(vision_embedder|embed_vision)": "vision_model",
    },
    "Qwen3VLModel": {r"^(?=language_model|visual)": "model."},
}


def renamed(weights, rules):
    for pattern, replacement in rules.items():
        weights = {re.sub(pattern, replacement, name): t for name, t in weights.items()}
    return weights


def published(class_name, config, weights):
    if class_name in _ENCODERS:
        # ComfyUI's encoders have no head.
        headless = {name: t for name, t in weights.items() if name != "lm_head.weight"}
        return renamed(headless, _ENCODERS[class_name])
    if class_name in ("AutoencoderKLWan", "AutoencoderKLQwenImage"):
        return _causal_vae(weights, config)
    if class_name == "AutoencoderKLQwenImage21":
        # Its convolutions have an axis for time, but for those of attention and resampling.
        is_flat = re.compile(r"attentions|resample\.|bias|gamma").search
        return _causal_vae(
            {n: t if is_flat(n) else t[:, :, None] for n, t in weights.items()}, config
        )
    if class_name == "AutoencoderKLLTX2Video":
        return renamed(weights, _LTX_VAE)
    if class_name.startswith("AutoencoderKLMiniMaxH3"):
        return _minimax_vae(weights, config["decoder_attention_head_dim"])
    if class_name == "AutoencoderKLFlux2":
        weights = renamed(weights, {"^quant": "encoder.quant", "^post_": "decoder.post_"})
    return original_vae(weights)


def original_vae(weights):
    """Its attention is made of convolutions."""
    weights = renamed(weights, _VAE)
    return {name: t[..., None, None] if t.ndim == 2 else t for name, t in weights.items()}


def _minimax_vae(weights, head_width):
    """Its query, key and value take turns head by head, and its MLP's gate comes first."""
    weights = dict(weights)
    for name, tensor in list(weights.items()):
        if ".to_q." in name:
            parts = [weights.pop(name.replace("to_q", f"to_{each}")) for each in "qkv"]
            heads = np.stack([p.reshape(len(p) // head_width, -1) for p in parts], axis=1)
            weights[name.replace("to_q", "to_qkv")] = heads.reshape(-1, *tensor.shape[1:])
        elif ".net.0." in name:
            weights[name] = np.roll(tensor, len(tensor) // 2, axis=0)
    rules = {key: value for key, value in _VAE.items() if key.startswith(("down", "conv_short"))}
    rules |= {"net.0.proj": "w1", "net.2": "w2", "to_out.0": "to_out", "proj_in": "x_embedder"}
    return renamed(weights, rules)


def _causal_vae(weights, config):
    def slot(m):
        """A level is its resnets, then its resampler. Wan 2.2 nests them, and 2.1 counts on."""
        way, level, resnets = m[1], int(m[2]), config["num_res_blocks"] + (m[1] == "up")
        place = int(m[3]) if m[3] else resnets
        if config.get("is_residual"):
            return f"{way}samples.{level}.{way}samples.{place}"
        return f"{way}samples.{level * (resnets + 1) + place}"

    rules = {
        r"\.((norm|conv)[12])": lambda m: f".residual.{_CAUSAL_RESNET[m[1]]}",
        "conv_shortcut": "shortcut",
        r"^quant_conv|(?<=\.)conv_in": "conv1",
        "^post_quant_conv": "conv2",
        "norm_out": "head.0",
        "conv_out": "head.2",
        r"mid_block.resnets.(\d)": lambda m: f"middle.{2 * int(m[1])}",
        "mid_block.attentions.0": "middle.1",
        r"(down|up)_blocks\.(\d)\.(?:resnets\.(\d)|(?:down|up)sampler(?:s\.0)?)": slot,
        "down_blocks": "downsamples",
    }
    return renamed(weights, rules)
