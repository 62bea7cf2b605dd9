"""How each network is recognised in a single file, and what its tensors are called there."""

import functools
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from impasto.models.specs import Config, overlay
from impasto_resources import FAMILIES, RESOURCES


class Reshaped(BaseModel, extra="forbid", frozen=True):
    """A reshape of the tensors whose diffusers names match. A size of 0 keeps the row count."""

    pattern: str
    ours: tuple[int, ...]
    theirs: tuple[int, ...]


class HeadBank(BaseModel, extra="forbid", frozen=True):
    """Output heads that diffusers lists one by one, and a file stacks in one layer.

    There, every head after the first is stored as its difference from the first.
    """

    theirs: str
    ours: str
    # The config's key for their number.
    count: str


class Layout(BaseModel, extra="forbid", frozen=True):
    """A network's signature in a single file, and its key map.

    `families/NAME/layout.toml` is a family's denoiser, and `networks/` has the encoders and VAEs.
    One that no other family has may be in `families/NAME/networks/`.
    `A|B` gives two alternative names for a tensor.
    """

    name: str
    # The layout that this one inherits from.
    like: str = ""
    # For a text encoder or VAE: its display name, and the classes that it can be loaded as.
    title: str = ""
    classes: tuple[str, ...] = ()

    # Tensors that must exist under one prefix, and text that must be in no tensor's name.
    has: tuple[str, ...]
    lacks: tuple[str, ...] = ()
    # The architecture that a GGUF file must state: llama.cpp names every network's tensors alike.
    architecture: str | None = None
    # Tensors that mark an unsupported look-alike, each with a description of that model.
    refused: dict[str, str] = {}
    # The same, for relatives that load as the base does. They are refused only for a new run.
    relatives: dict[str, str] = {}
    # Config values that must agree with a tensor's axis, perhaps times another config value.
    sizes: dict[str, tuple[str, int] | tuple[str, int, str]]
    # Defaults for those values, where a config leaves them out.
    defaults: Config = {}
    # Config values read from the file: block counts, the blocks with a tensor, a tensor's presence.
    counts: dict[str, str] = {}
    members: dict[str, str] = {}
    flags: dict[str, str] = {}
    # Further stacks of blocks, by the last part of their names, each with its key in `counts`.
    equally_deep: dict[str, str] = {}
    # The tensor whose rows are the greatest width of a VAE's decoder.
    decoder_input: str | None = None
    # For each variant that has one, the tensor by which ComfyUI knows its files. It may be empty.
    variant_marks: dict[str, str] = {}
    # Patterns in file names, for variants and components that headers do not tell apart.
    # `part_names` is matched against the name in lower case, the others against it as written.
    variant_names: dict[str, str] = {}
    part_names: dict[str, str] = {}
    # A pattern for the publisher's own VAE file, which is preferred to others named for the family.
    official_vae: str | None = None

    # Patterns matched against `names.words` of the file's name. They give the relative that it
    # marks, and the scheduler config values that it implies.
    relative_names: dict[str, str] = {}
    scheduler_names: dict[str, Config] = {}

    # The publisher's diffusers folder has this file's names too, and quantized weights.
    in_folders: bool = False

    # The key map, from the file's names to diffusers'. `starts` renames prefixes.
    starts: dict[str, str] = {}
    # `layers` renames the layers in a numbered block. A fused layer maps to several names.
    layers: dict[str, tuple[str, ...]] = {}
    # Block stacks with their own layer names, each with a pattern for how those names begin.
    own_layers: dict[str, str] = {}
    numbering: Literal["unet", "vae", "causal_vae"] | None = None
    # Further `starts` and `layers`, which are read and never written.
    aliases: dict[str, str] = {}
    layer_aliases: dict[str, tuple[str, ...]] = {}
    # The file's names that end in `scale` in place of `weight`.
    scales: str | None = None
    # Layers whose two halves diffusers stores in reverse order. `{last}` is the last block.
    swapped: tuple[str, ...] = ()
    # The same, for a layer of every block.
    swapped_in_blocks: tuple[str, ...] = ()
    # Where a fused layer's parts take turns head by head: the config's key for a head's width.
    # Such files are read, and never written.
    interleaved_by: str | None = None
    head_bank: HeadBank | None = None
    transposed: tuple[str, ...] = ()
    reshaped: tuple[Reshaped, ...] = ()
    # Prefixes of tensors that ordinary files have, and that the network does not use.
    spare: tuple[str, ...] = ()
    # Where a file holds other networks under the same prefix: how this one's diffusers names begin.
    owns: tuple[str, ...] = ("",)
    optional: dict[str, Literal["identity", "unused"]] = {}
    # Whether the rest of the network is in the denoiser's file.
    is_partial: bool = False
    # The prefixes of an encoder's vision tower, if its files come without one.
    absent_vision: tuple[str, ...] = ()

    # For writing a single file: the key prefix, and the other components with their layouts.
    prefix: str = ""
    bundled: dict[str, str] = {}
    # What ComfyUI needs as JSON in the header of such a file, and what each variant changes in it.
    metadata: dict[str, Config] = {}
    variant_metadata: dict[str, dict[str, Config]] = {}
    # Tensors that ComfyUI reads from such a file, and diffusers computes.
    constants: dict[str, tuple[float, ...]] = {}

    def stand_in(self, name: str) -> Literal["identity", "unused", "absent"] | None:
        """Say what replaces a weight that a file lacks, or None if it may not lack it."""
        return "absent" if name.startswith(self.absent_vision) else self.optional.get(name)


@dataclass(frozen=True)
class Network:
    """A network that was found in a file, or in the shards of a folder."""

    files: tuple[Path, ...]
    prefix: str
    layout: Layout = field(repr=False)
    sizes: dict[str, int | None]
    fitted: Config
    # Why it cannot be used, such as an unsupported quantization.
    obstacle: str | None = None
    # The relative of its family's base model that it is, if any.
    relative: str | None = None
    # The folder of its shards, if it was opened by that folder.
    folder: Path | None = field(default=None, compare=False)
    # The name of its quantization, if that is more than fp8 with a scale for each layer.
    quantization: str | None = field(default=None, compare=False)

    def titled(self, title: str) -> str:
        """Add the quantization, if there is one, to a title."""
        return f"{title}, {self.quantization}" if self.quantization else title

    @property
    def place(self) -> Path:
        """The path to show and store: its folder, or its first file."""
        return self.folder or self.files[0]

    def fit(self, config: Config) -> Config:
        """Return the config with the values that were read off the file."""
        config = {key: self.fitted.get(key, value) for key, value in config.items()}
        own, widths = self.fitted.get("decoder_width"), config.get("block_out_channels")
        # FLUX.2's small decoder is the usual one with every level narrowed alike.
        if own and widths and own != widths[-1]:
            config["decoder_block_out_channels"] = [each * own // widths[-1] for each in widths]
        return config

    def differences(self, config: Config) -> dict[str, tuple[Any, Any]]:
        """Return each size that differs from the config's, as (the file's, the config's)."""
        found, config = {}, self.layout.defaults | config
        for key, (_, _, *per) in self.layout.sizes.items():
            size, unit = self.sizes[key], _value(config, per[0]) if per else 1
            if (own := size and size / unit) != _value(config, key):
                found[key] = own and round(own), _value(config, key)
        return found


@functools.cache
def layouts() -> dict[str, Layout]:
    files = {file.parent.name: file for file in sorted(FAMILIES.glob("*/layout.toml"))}
    for folder in (RESOURCES / "networks", *sorted(FAMILIES.glob("*/networks"))):
        files |= {file.stem: file for file in sorted(folder.glob("*.toml"))}
    tables = {name: tomllib.loads(file.read_text("utf-8")) for name, file in files.items()}
    return {
        name: Layout(name=name, **overlay(tables.get(table.get("like", ""), {}), table))
        for name, table in tables.items()
    }


def _value(config: Config, key: str) -> Any:
    group, _, last = key.rpartition(".")
    # Older configs of transformers have no groups.
    values = config.get(group, config)
    return values[int(last)] if isinstance(values, list) else values.get(last)
