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
    """The tensors whose diffusers names match, and their two shapes. 0 keeps the rows."""

    pattern: str
    ours: tuple[int, ...]
    theirs: tuple[int, ...]


class Layout(BaseModel, extra="forbid", frozen=True):
    """A network's signature in a single file, and its key map.

    `families/NAME/layout.toml` is a family's denoiser, and `networks/` has the encoders and VAEs.
    `A|B` names a tensor either way.
    """

    name: str
    # The layout that this one is laid over.
    like: str = ""
    # Of a part: what it is called, and the classes that it can fill.
    title: str = ""
    classes: tuple[str, ...] = ()

    # Tensors that it has after some prefix, and text that is in none of the file's names.
    has: tuple[str, ...]
    lacks: tuple[str, ...] = ()
    # Tensors that mark a look-alike, and what that is.
    refused: dict[str, str] = {}
    # The same, for relatives that load as the base does. They are refused only for a new run.
    relatives: dict[str, str] = {}
    # Config values that must agree with a tensor's axis, perhaps times another config value.
    sizes: dict[str, tuple[str, int] | tuple[str, int, str]]
    # What a config that leaves one of those out means by it.
    defaults: Config = {}
    # Config values read off the file: how many blocks, which have a tensor, whether one is there.
    counts: dict[str, str] = {}
    members: dict[str, str] = {}
    flags: dict[str, str] = {}
    # The tensor whose rows are the greatest width of a VAE's decoder.
    decoder_input: str | None = None
    # Patterns in file names, for variants and components that headers do not tell apart.
    # The first two see a name as it is written, and the last in lower case.
    variant_names: dict[str, str] = {}
    refused_names: dict[str, str] = {}
    part_names: dict[str, str] = {}
    # The publisher's VAE, which goes before others whose names also say that they are its family's.
    official_vae: str | None = None

    # These two see a name as `names.words` splits it: what it marks, and what it says of the
    # scheduler's config.
    relative_names: dict[str, str] = {}
    scheduler_names: dict[str, Config] = {}

    # The key map: the file's names, then diffusers'. First, how names begin.
    starts: dict[str, str] = {}
    # Then the layers in a numbered block. Several names share out a fused layer's rows.
    layers: dict[str, tuple[str, ...]] = {}
    # A stack whose blocks have their own kind of layer, and how those layers' names begin.
    own_layers: dict[str, str] = {}
    numbering: Literal["unet", "vae", "causal_vae"] | None = None
    # Further `starts` and `layers`, which are read and never written.
    aliases: dict[str, str] = {}
    layer_aliases: dict[str, tuple[str, ...]] = {}
    # The file's names that end in `scale` in place of `weight`.
    scales: str | None = None
    # Layers whose halves diffusers has the other way round. `{last}` is the last block.
    swapped: tuple[str, ...] = ()
    transposed: tuple[str, ...] = ()
    reshaped: tuple[Reshaped, ...] = ()
    # Beginnings of names that ordinary files have, and that the network has no use for.
    spare: tuple[str, ...] = ()
    optional: dict[str, Literal["identity", "unused"]] = {}

    # In a file that we write: how names begin, and the other components with their layouts.
    prefix: str = ""
    bundled: dict[str, str] = {}


@dataclass(frozen=True)
class Network:
    """A network that was found in a file, or in the shards of a folder."""

    files: tuple[Path, ...]
    prefix: str
    layout: Layout = field(repr=False)
    sizes: dict[str, int | None]
    fitted: Config
    # What it is, if that keeps it from being used.
    obstacle: str | None = None
    # What it is, if it only looks like its family's base.
    relative: str | None = None
    # Set if it was named by the folder of its shards.
    folder: Path | None = field(default=None, compare=False)

    @property
    def place(self) -> Path:
        """The path that names it."""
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
        """Return the sizes in which it differs from a config: its own, then the config's."""
        found, config = {}, self.layout.defaults | config
        for key, (_, _, *per) in self.layout.sizes.items():
            size, unit = self.sizes[key], _value(config, per[0]) if per else 1
            if (own := size and size / unit) != _value(config, key):
                found[key] = own and round(own), _value(config, key)
        return found


@functools.cache
def layouts() -> dict[str, Layout]:
    files = {file.parent.name: file for file in sorted(FAMILIES.glob("*/layout.toml"))}
    files |= {file.stem: file for file in sorted((RESOURCES / "networks").glob("*.toml"))}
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
