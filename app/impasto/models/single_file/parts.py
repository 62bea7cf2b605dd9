"""Finds the files for a model's text encoders and VAE, from the settings or on this computer."""

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.models import library
from impasto.models.folder import ModelFolder
from impasto.models.hub.download import cached_folders
from impasto.models.layouts import Network, layouts
from impasto.models.names import SHARD
from impasto.models.single_file.recognition import contents_of
from impasto.models.specs import Config, blueprint_config
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused

_BLIND = "without the vision tower that an edit needs"


@dataclass(frozen=True, kw_only=True)
class Slot:
    """A component that a file can fill: one that has weights, other than a denoiser."""

    component: str
    class_name: str
    config: Config
    is_vae: bool
    # Patterns for the usual names of its files, and for the publisher's own file.
    usual_name: str | None
    official_name: str | None
    # Whether a text encoder is always shown pictures too, as an edit model's may be.
    sees_pictures: bool

    @property
    def title(self) -> str:
        titles = (each.title for each in layouts().values() if self.class_name in each.classes)
        return next(titles, self.class_name)

    def is_kind_of(self, network: Network) -> bool:
        return self.class_name in network.layout.classes

    def takes(self, network: Network) -> bool:
        return self.is_kind_of(network) and not (
            self.obstacle_in(network) or network.differences(self.config)
        )

    def obstacle_in(self, network: Network) -> str | None:
        is_blind = self.sees_pictures and network.layout.absent_vision
        return _BLIND if is_blind else network.obstacle

    def is_named_by(self, network: Network) -> bool:
        return _is_called(network, self.usual_name)

    def preference(self, network: Network) -> tuple[bool, bool, bool]:
        is_whole = not network.layout.absent_vision
        return is_whole, _is_called(network, self.official_name), self.is_named_by(network)


class PartSearch:
    """Finds parts near a model or in the library, searching each folder only once."""

    def __init__(self) -> None:
        in_library = functools.cache(lambda: library.files_in(library.library_folders()))
        self.near = functools.cache(
            lambda folder: _loose_networks([*library.files_near(folder), *in_library()])
        )


def with_parts(model: ModelFolder, settings: ModelSettings, search: PartSearch) -> ModelFolder:
    """Add text encoders and a VAE: from the settings, else the file itself, else this computer."""
    assert model.checkpoint
    slots, folder = _slots(model), model.checkpoint.parent
    parts = _assign(slots, contents_of(model.checkpoint).networks) | named_parts(model, settings)
    for slot in (slot for slot in slots if slot.component not in parts):
        nearby = [each for each in search.near(folder) if each not in parts.values()]
        # Several families' VAEs have the same header, so a VAE's file name must match too.
        nearby = [each for each in nearby if slot.is_named_by(each) or not slot.is_vae]
        if own_name := model.spec.own_parts.get(slot.component):
            nearby = [each for each in nearby if _is_called(each, own_name)]
        # The publisher's cached files are more certain than files that only have the right shapes.
        downloaded = _loose_networks(cached_folders(model.spec, slot.component))
        parts |= _assign([slot], downloaded) or _assign([slot], nearby)
    parts |= {
        name: replace(part, files=part.files + model.parts[model.spec.components.denoiser].files)
        for name, part in parts.items()
        if part.layout.is_partial
    }
    unfilled = [slot for slot in slots if slot.component not in parts]
    return replace(
        model,
        parts=model.parts | parts,
        missing={slot.component: slot.title for slot in unfilled},
        passed_over=tuple(
            f"{each.place} is a {each.layout.title}, {_why_not([slot], [each])}."
            for slot in unfilled
            for each in search.near(folder)
            if _looks_right(slot, each)
        ),
    )


def named_parts(model: ModelFolder, settings: ModelSettings) -> dict[str, Network]:
    """Match the files that `model.vae` and `model.text_encoders` name with their components."""
    chosen: dict[str, Network] = {}
    names = [("model.vae", settings.vae)] if settings.vae else []
    for key, name in names + [("model.text_encoders", name) for name in settings.text_encoders]:
        try:
            contents = contents_of(library.locate(name))
        except Refused as error:
            raise BadSetting(key, error.cause, error.advice, *error.actions) from error
        slots = [slot for slot in _slots(model) if slot.is_vae == (key == "model.vae")]
        slots.sort(key=lambda slot: not any(map(slot.is_named_by, contents.networks)))
        found = _assign([slot for slot in slots if slot.component not in chosen], contents.networks)
        if not found:
            cause = f"{contents.path} is {contents.title}, {_why_not(slots, contents.networks)}."
            takes = " and ".join(f"its own {slot.title}" for slot in slots) or "no such part"
            advice = f"{model.spec.title} takes {takes}. Change {key}, or leave it out."
            raise BadSetting(key, cause, advice)
        chosen |= found
    return chosen


def check_can_edit(model: ModelFolder) -> None:
    """Refuse a text encoder that would be shown an edit's pictures, and cannot see them."""
    is_shown = model.spec.source and model.spec.source.shown_to_text
    for part in model.parts.values():
        if is_shown and part.layout.absent_vision:
            cause = f"{part.place} is a {part.layout.title}, but {_BLIND}."
            advice = "Name its safetensors file in model.text_encoders."
            raise BadSetting("model.text_encoders", cause, advice)


def describe_differences(network: Network, config: Config) -> str:
    differences = network.differences(config).items()
    return " and ".join(f"{key} is {own}, not {usual}" for key, (own, usual) in differences)


def slot_of(model: ModelFolder, component: str) -> Slot:
    layout, source = layouts().get(model.spec.name), model.spec.source
    is_vae = component == model.spec.components.autoencoder
    # Of a hub model, only the denoiser's config may be here yet.
    is_here = (model.folder_of(component) / "config.json").is_file()
    return Slot(
        component=component,
        class_name=model.class_of(component)[1],
        config=model.config(component)
        if is_here
        else blueprint_config(model.spec, "full", component),
        is_vae=is_vae,
        usual_name=layout.part_names.get(component) if layout else None,
        official_name=layout.official_vae if layout and is_vae else None,
        sees_pictures=bool(source and source.shown_to_text and not source.optional),
    )


def _slots(model: ModelFolder) -> list[Slot]:
    components = model.spec.components
    names = (components.autoencoder, *components.text, *components.vision)
    return [slot_of(model, name) for name in names if name and model.has_weights(name)]


def _assign(slots: Sequence[Slot], networks: Sequence[Network]) -> dict[str, Network]:
    """Give each slot a network of its own: one with the usual name, else the first that fits."""
    chosen: dict[str, Network] = {}
    for slot in slots:
        fitting = [each for each in networks if slot.takes(each) and each not in chosen.values()]
        if fitting:
            chosen[slot.component] = max(fitting, key=slot.preference)
    return chosen


def _loose_networks(files: Iterable[Path]) -> list[Network]:
    """List the networks in files that have no denoiser, the most precise first."""
    found: list[Network] = []
    for file in dict.fromkeys(files):
        with contextlib.suppress(Refused):
            if not (contents := contents_of(file)).denoiser:
                found += contents.networks
    return sorted(found, key=lambda each: -sum(file.stat().st_size for file in each.files))


def _is_called(network: Network, pattern: str | None) -> bool:
    name = f"{SHARD.sub('', network.place.name)} {network.prefix}".lower()
    return pattern is not None and bool(re.search(pattern, name))


def _looks_right(slot: Slot, network: Network) -> bool:
    """Tell whether a user would expect the network to fill the slot."""
    if not slot.is_kind_of(network):
        return False
    has_right_size = not network.differences(slot.config)
    return slot.is_named_by(network) or bool(slot.obstacle_in(network) and has_right_size)


def _why_not(slots: Sequence[Slot], networks: Sequence[Network]) -> str:
    alike = [(slot, each) for slot in slots for each in networks if slot.is_kind_of(each)]
    if not alike:
        return "which is not the part that this model needs"
    if any(slot.takes(network) for slot, network in alike):
        return "and another file already fills its place"
    slot, network = alike[0]
    if obstacle := slot.obstacle_in(network):
        return f"but {obstacle}"
    return f"but for another model: its {describe_differences(network, slot.config)}"
