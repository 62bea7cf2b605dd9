"""Tiny random vision-language models, saved under the names that their publishers use."""

import shutil

from impasto.models.specs import blueprint_config, family_spec
from impasto_resources import VOCABULARIES

_QWEN_IDS = {"vision_start_token_id": 259, "vision_end_token_id": 260, "image_token_id": 261}
# As JoyCaption's does, this takes plain text, and adds the picture itself.
_LLAVA_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'user' %}<|image_pad|>{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


def save_tiny_captioner(kind, folder):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    shutil.copytree(VOCABULARIES / "qwen2", folder)
    config = _llava(folder) if kind == "llava" else _qwen(kind, folder)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config))
    # With the usual small weights, every picture would get the same answer.
    for weight in model.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=2 / weight[0].numel() ** 0.5)
    model.save_pretrained(folder, max_shard_size="60KB")
    return folder


def _qwen(kind, folder):
    (folder / "preprocessor_config.json").write_text("{}")
    family = {"qwen3_vl": "krea2", "qwen2_5_vl": "qwen-image"}[kind]
    config = blueprint_config(family_spec(family), "tiny", "text_encoder")
    return config | _QWEN_IDS | {"tie_word_embeddings": kind == "qwen3_vl"}


def _llava(folder):
    from transformers import AutoTokenizer, LlavaProcessor, SiglipImageProcessorPil

    LlavaProcessor(
        SiglipImageProcessorPil(size={"height": 56, "width": 56}),
        AutoTokenizer.from_pretrained(folder),
        patch_size=14,
        vision_feature_select_strategy="full",
        chat_template=_LLAVA_TEMPLATE,
        image_token="<|image_pad|>",
    ).save_pretrained(folder)
    shared = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return {
        "model_type": "llava",
        "image_token_index": _QWEN_IDS["image_token_id"],
        "vision_feature_select_strategy": "full",
        "text_config": {"model_type": "llama", "vocab_size": 264, "num_hidden_layers": 3, **shared},
        "vision_config": {"model_type": "siglip_vision_model", "num_hidden_layers": 2, **shared}
        | {"image_size": 56, "patch_size": 14},
    }
