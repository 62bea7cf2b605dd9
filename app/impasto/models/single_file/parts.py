"""Matches a model's encoders and VAE with files: those that settings name, and those at hand."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from impasto.models.layouts import Config, Network, layouts
from impasto.models.library import locate
from impasto.models.names import SHARD
from impasto.models.single_file.recognition import contents_of
from impasto.models.specs import FamilySpec
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused

USE_WIDER = "Use a copy in fp8, fp16, bf16 or fp32."


@dataclass(frozen=True)
class Slot:
    """A component that has weights, other than a denoiser."""

    component: str
    class_name: str
    config: Config
    is_autoencoder: bool
    # What its files are usually called.
    pattern: str | None
    # What the publisher's own is called, where the first pattern also fits others.
    official: str | None = None

    @property
    def title(self) -> str:
        titles = (each.title for each in layouts().values() if self.class_name in each.classes)
        return next(titles, self.class_name)

    def takes(self, network: Network) -> bool:
        is_kind = self.class_name in network.layout.classes
        return is_kind and not network.obstacle and not network.differences(self.config)

    def is_named_by(self, network: Network) -> bool:
        return _is_called(network, self.pattern)

    def preference(self, network: Network) -> tuple[bool, bool]:
        return _is_called(network, self.official), self.is_named_by(network)


def _is_called(network: Network, pattern: str | None) -> bool:
    name = f"{SHARD.sub('', network.place.name)} {network.prefix}".lower()
    return pattern is not None and bool(re.search(pattern, name))


def slot_for(spec: FamilySpec, component: str, class_name: str, config: Config) -> Slot:
    layout, is_autoencoder = layouts().get(spec.name), component == spec.components.autoencoder
    pattern = layout.part_names.get(component) if layout else None
    official = layout.official_vae if layout and is_autoencoder else None
    return Slot(component, class_name, config, is_autoencoder, pattern, official)


def assign(slots: Sequence[Slot], networks: Sequence[Network]) -> dict[str, Network]:
    """Each network serves once. One with the usual name goes before those listed earlier."""
    chosen: dict[str, Network] = {}
    for slot in slots:
        fitting = [each for each in networks if slot.takes(each) and each not in chosen.values()]
        if fitting:
            chosen[slot.component] = max(fitting, key=slot.preference)
    return chosen


def named_parts(slots: Sequence[Slot], settings: ModelSettings, title: str) -> dict[str, Network]:
    chosen: dict[str, Network] = {}
    names = [("model.vae", settings.vae)] if settings.vae else []
    for key, name in names + [("model.text_encoders", name) for name in settings.text_encoders]:
        try:
            contents = contents_of(locate(name))
        except Refused as error:
            raise BadSetting(key, error.cause, error.remedy) from error
        wanted = [slot for slot in slots if slot.is_autoencoder == (key == "model.vae")]
        wanted.sort(key=lambda slot: not any(map(slot.is_named_by, contents.networks)))
        found = assign([slot for slot in wanted if slot.component not in chosen], contents.networks)
        if not found:
            cause = f"{contents.path} is {contents.title}, {_why_not(wanted, contents.networks)}."
            takes = " and ".join(f"its own {slot.title}" for slot in wanted) or "no such part"
            raise BadSetting(key, cause, f"{title} takes {takes}. Change {key}, or leave it out.")
        chosen |= found
    return chosen


def loose_networks(files: Iterable[Path]) -> list[Network]:
    """Those in files of their own, the most precise first."""
    found: list[Network] = []
    for file in dict.fromkeys(files):
        with contextlib.suppress(Refused):
            if not (contents := contents_of(file)).denoiser:
                found += contents.networks
    return sorted(found, key=lambda each: -sum(file.stat().st_size for file in each.files))


def found_parts(slots: Sequence[Slot], networks: Sequence[Network]) -> dict[str, Network]:
    """Several families' VAEs have the same header, so one is taken only on its name."""
    chosen = assign([slot for slot in slots if not slot.is_autoencoder], networks)
    for slot in slots:
        if slot.is_autoencoder:
            chosen |= assign([slot], [each for each in networks if slot.is_named_by(each)])
    return chosen


def passed_over(slots: Sequence[Slot], networks: Sequence[Network]) -> tuple[str, ...]:
    """Says why the files that a user would expect to fill these slots do not."""
    return tuple(
        f"{each.place} is a {each.layout.title}, {_why_not([slot], [each])}."
        for slot in slots
        for each in networks
        if slot.class_name in each.layout.classes
        and (slot.is_named_by(each) or (each.obstacle and not each.differences(slot.config)))
    )


def describe_differences(network: Network, config: Config) -> str:
    differences = network.differences(config).items()
    return " and ".join(f"{key} is {own}, not {usual}" for key, (own, usual) in differences)


def _why_not(slots: Sequence[Slot], networks: Sequence[Network]) -> str:
    alike = [(s, n) for s in slots for n in networks if s.class_name in n.layout.classes]
    if not alike:
        return "which is not the part that this model needs"
    if any(slot.takes(network) for slot, network in alike):
        return "and another file already fills its place"
    slot, network = alike[0]
    if network.obstacle:
        return f"but {network.obstacle}"
    return f"but for another model: its {describe_differences(network, slot.config)}"
