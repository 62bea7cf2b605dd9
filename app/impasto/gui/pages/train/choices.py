"""The models and the methods, as the Train page lists them."""

import os
from collections.abc import Callable
from functools import partial

from impasto.gui import words
from impasto.gui.widgets.controls import MenuItem, Submenu
from impasto.models.specs import CatalogModel, catalog_models, family_specs

METHODS: dict[str, tuple[str, str]] = {
    "lora": ("LoRA", "A small add-on that every program loads. The usual choice."),
    "dora": ("DoRA", "A LoRA that also learns each layer's strength. Slower to train."),
    "loha": ("LoHa", "An add-on that holds more than a LoRA of its size. For ComfyUI."),
    "lokr": ("LoKr", "A very small add-on. For ComfyUI."),
    "embedding": ("Embedding", "Teaches SD1.5 or SDXL a word, and leaves the model as it is."),
    "full": ("Full fine-tune", "Trains the whole model. It needs far more memory and disk."),
}


def listed_model(source: str) -> CatalogModel | None:
    """A run's settings name it by its hub id."""
    return next((m for m in catalog_models().values() if source in (m.name, m.hub_id)), None)


def model_items(choose: Callable[[str], None]) -> list[MenuItem]:
    """A line for each family, so that the menu fits a small screen."""
    lines: dict[str, MenuItem] = {}
    for spec in family_specs().values():
        items = [(_label(model), partial(choose, model.name)) for model in spec.models]
        if len(items) == 1:
            lines[spec.models[0].title] = items[0]
        elif items:
            title = _shared_words([model.title for model in spec.models]) or spec.title
            kind = "video models" if spec.frame_step else "models"
            lines[title] = Submenu(f"{title}{words.DOT}{len(items)} {kind}", items)
    return [lines[title] for title in sorted(lines, key=str.casefold)]


def _label(model: CatalogModel) -> str:
    facts = [model.title, words.size(model.download_gib * 2**30), model.licence]
    return words.DOT.join([*facts, "gated"] if model.gated else facts)


def _shared_words(titles: list[str]) -> str:
    """Wan, of Wan 2.1 and Wan 2.2; Qwen-Image, of Qwen-Image and Qwen-Image-Edit."""
    shared = os.path.commonprefix(titles)  # noqa: RUF071 (these are not paths)
    return shared if shared in titles else shared.rpartition(" ")[0]
