"""Adapter metadata: writes ours, reads other trainers', and filters it for conversion."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from impasto import __version__
from impasto.adapters.slider_tag import SLIDER_ENTRIES, is_slider
from impasto.models.specs import FamilySpec
from impasto.settings.values import is_hub_id
from impasto_system.documents import load_json

KINDS = {"lora": "LoRA", "dora": "DoRA", "loha": "LoHa", "lokr": "LoKr"}
_TAGS = 10
_SETTING_KEYS = {
    "model": "ss_sd_model_name",
    "resolution": "ss_resolution",
    "prediction": "modelspec.prediction_type",
    "learning_rate": "ss_learning_rate",
    "optimizer": "ss_optimizer",
    "schedule": "ss_lr_scheduler",
    "steps": "ss_steps",
    "epochs": "ss_epoch",
    "pictures": "ss_num_train_images",
    "clip_skip": "ss_clip_skip",
}
_CREDIT_KEYS = {
    "title": "modelspec.title",
    "name": "ss_output_name",
    "author": "modelspec.author",
    "licence": "modelspec.license",
    "date": "modelspec.date",
    "description": "modelspec.description",
    "comment": "ss_training_comment",
}
# The maker's credit and terms stay with their work.
_KEPT = {
    *_SETTING_KEYS.values(),
    "modelspec.author",
    "modelspec.license",
    "modelspec.resolution",
    "ss_v_parameterization",
}
_FOLDER_KEYS = ("ss_dataset_dirs", "ss_reg_dataset_dirs")
# These keys describe the tensors, and reveal nothing about the author or the dataset.
_TECHNICAL = re.compile(
    r"format|impasto_.*|ss_network_(module|args|dim|alpha)|ss_v2|ss_base_model_version|sshs_.*"
    r"|modelspec\.(sai_model_spec|architecture|implementation|resolution|hash_sha256)"
)
# A path: from a drive letter, network share, `~` or root, up to the end of a quoted value.
_PATH = re.compile(r"""(?<![\w:/.\\])(?:[A-Za-z]:[\\/]|\\\\|~?/(?=[^\s/"',]+/))[^"'\n]*""")


def describe_family(spec: FamilySpec, method: str, is_distilled: bool = False) -> dict[str, str]:
    """Return the entries that name the family. ModelSpec requires an architecture."""
    kind = "textual-inversion" if method == "embedding" else "lora"
    return {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"{spec.architecture(is_distilled)}/{kind}",
        "modelspec.implementation": spec.export.implementation,
        "ss_base_model_version": spec.export.base_version,
    }


def describe_adapter(spec: FamilySpec, method: str, rank: int, alpha: float) -> dict[str, str]:
    """Return the entries that describe the tensors."""
    entries = {"format": "pt", "impasto_version": __version__}
    if method == "embedding":
        return entries
    if method != "lora":
        arguments = {"algo": "lora", "dora_wd": True} if method == "dora" else {"algo": method}
        entries["ss_network_args"] = json.dumps(arguments)
    return entries | {
        "ss_network_module": "networks.lora" if method == "lora" else "lycoris.kohya",
        "ss_network_dim": str(rank),
        "ss_network_alpha": str(alpha if spec.export.form == "kohya" else rank),
        # Stored even when alpha is folded into the weights, so that training can continue.
        "impasto_alpha": str(alpha),
    }


def describe_triggers(triggers: Sequence[str]) -> dict[str, str]:
    """Return the triggers as a ModelSpec entry, and as tags, which some programs read instead."""
    if not triggers:
        return {}
    return {
        "modelspec.trigger_phrase": ", ".join(triggers),
        "ss_tag_frequency": json.dumps({f"1_{word}": {word: 1} for word in triggers}),
    }


def credit_entries(**texts: str) -> dict[str, str]:
    """Return the entries for texts that are named as `disclosed_by` and `settings_in` name them."""
    keys = _CREDIT_KEYS | _SETTING_KEYS
    return {keys[name]: text for name, text in texts.items() if text}


def title_entries(path: Path, private_names: Iterable[str], description: str) -> dict[str, str]:
    """Title a file by its name, or by `description` if the name holds one of `private_names`.

    ModelSpec requires a title. `ss_output_name` is optional, and programs take it for a second
    name to call the file by, so it is written only where it is the file's name.
    """
    if holds_any(path.stem, private_names):
        return {"modelspec.title": description}
    # A name that is not valid Unicode cannot go into a header.
    name = path.stem.encode(errors="replace").decode()
    return {"modelspec.title": name, "ss_output_name": name}


def holds_any(text: str, names: Iterable[str]) -> bool:
    """Tell whether one of the names is in the text, whatever case and separators they have."""
    return any(_words(name) in _words(text) for name in names)


def triggers_in(metadata: Mapping[str, str]) -> list[str]:
    words = metadata.get("modelspec.trigger_phrase", "").split(",")
    for folder, tags in _tags_by_folder(metadata).items():
        if _is_trigger(folder, tags):
            words += folder.removeprefix("1_").split(",")
    return list(dict.fromkeys(filter(None, map(str.strip, words))))


def settings_in(metadata: Mapping[str, str]) -> dict[str, str]:
    return _named(metadata, _SETTING_KEYS)


def commonest_tags(metadata: Mapping[str, str]) -> list[str]:
    counts = sum(map(Counter, _tags_by_folder(metadata).values()), Counter[str]())
    return [tag for tag, _ in counts.most_common(_TAGS)]


def disclosed_by(metadata: Mapping[str, str]) -> dict[str, str | list[str]]:
    """List what the metadata reveals to others, besides triggers, tags and settings."""
    tagged = _tags_by_folder(metadata)
    folders = [folder for folder, tags in tagged.items() if not _is_trigger(folder, tags)]
    folders += [folder for key in _FOLDER_KEYS for folder in _table(metadata, key)]
    shown = {*_CREDIT_KEYS.values(), *_SETTING_KEYS.values(), *_FOLDER_KEYS}
    shown |= {"modelspec.trigger_phrase", "ss_tag_frequency"}
    others = [key for key in metadata if key not in shown and not _TECHNICAL.fullmatch(key)]
    # An embedded base64 image has slashes too, and is not a path.
    texts = (value for value in metadata.values() if not value.startswith("data:"))
    lists = {
        "folders": folders,
        "paths": [path for text in texts for path in _PATH.findall(text)],
        "other_entries": others,
    }
    found = {name: sorted(set(values)) for name, values in lists.items() if values}
    return {**_named(metadata, _CREDIT_KEYS), **found}


def kept_by_conversion(metadata: Mapping[str, str]) -> dict[str, str]:
    """Choose the entries that stay true of a converted file, and that name no folder or tag."""
    kept = {
        key: value
        for key, value in metadata.items()
        if key in _KEPT and value != "None" and not _PATH.search(value)
    }
    # A hub id has one slash. Anything else with a separator is a relative path.
    model = kept.get("ss_sd_model_name", "")
    if re.search(r"[\\/]", model) and not is_hub_id(model):
        del kept["ss_sd_model_name"]
    slider = {key: value for key, value in SLIDER_ENTRIES.items() if key in metadata}
    return kept | (slider if is_slider(metadata) else {})


def kept_by_combining(headers: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Credit every maker and name every licence. Of the settings, keep only a shared model."""

    def values(key: str) -> list[str]:
        return list(dict.fromkeys(header.get(key, "") for header in headers))

    joined = {n: "; ".join(filter(None, values(_CREDIT_KEYS[n]))) for n in ("author", "licence")}
    model, *others = values(_SETTING_KEYS["model"])
    return credit_entries(**joined, model="" if others else model)


def _named(metadata: Mapping[str, str], keys: Mapping[str, str]) -> dict[str, str]:
    # sd-scripts writes None for an entry that was not set.
    found = {name: metadata.get(key, "None") for name, key in keys.items()}
    return {name: value for name, value in found.items() if value != "None"}


def _is_trigger(folder: str, tags: Mapping[str, int]) -> bool:
    # ai-toolkit notes its trigger only as the one tag of a folder that is named after it.
    return folder.startswith("1_") and tags == {folder.removeprefix("1_"): 1}


def _tags_by_folder(metadata: Mapping[str, str]) -> dict[str, dict[str, int]]:
    return {
        folder: {tag.strip(): count for tag, count in tags.items() if isinstance(count, int)}
        for folder, tags in _table(metadata, "ss_tag_frequency").items()
        if isinstance(tags, dict)
    }


def _table(metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    """Read an entry that holds a JSON object. Any other counts as empty."""
    try:
        table = load_json(metadata.get(key, "{}"))
    except ValueError:
        return {}
    return table if isinstance(table, dict) else {}


def _words(name: str) -> str:
    """Return a name's words between spaces, whatever case and separators it has."""
    return " ".join(["", *(re.findall(r"[^\W_]+", name.casefold()) or [name]), ""])
