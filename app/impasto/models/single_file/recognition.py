"""Recognises the networks in a file, from its header alone."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.models.folder import choose_weights
from impasto.models.layouts import Layout, Network, layouts
from impasto.models.names import SHARD, says_distilled
from impasto.models.quantized.files import packed_weights, read_model_header
from impasto.models.quantized.gguf_file import ARCHITECTURE_KEY
from impasto.models.quantized.packed import UnreadableQuantization, title_of
from impasto.models.specs import Config
from impasto.models.tensors import Header, damaged
from impasto_system.errors import Refused
from impasto_system.gc_pause import collector_paused

_ADAPTER_MARKS = ("lora_", ".lora.", ".hada_", ".lokr_")
_REMEMBERED_FILES = 4096
# A metadata key that records the variant of a file that we wrote, since sizes may not tell it.
VARIANT_KEY = "impasto_variant"
DISTILLED_KEY = "impasto_distilled"


@dataclass(frozen=True)
class Contents:
    """What a file holds."""

    path: Path
    networks: tuple[Network, ...]
    is_adapter: bool
    predicts_v: bool
    has_zero_terminal_snr: bool
    variant: str | None
    is_marked_distilled: bool

    @property
    def denoiser(self) -> Network | None:
        return next((each for each in self.networks if not each.layout.classes), None)

    @property
    def title(self) -> str:
        """What the file is, worded to follow "is"."""
        if self.denoiser:
            return f"a model of the {self.denoiser.layout.name} family"
        if self.networks:
            return f"a {self.networks[0].layout.title}"
        return "a LoRA" if self.is_adapter else "nothing that Impasto knows"


def contents_of(path: Path) -> Contents:
    """Read a file, the whole set that a shard belongs to, or one component's diffusers folder."""
    if path.is_dir():
        weights = choose_weights(file.name for file in path.iterdir())
        if not (weights and weights.is_safetensors):
            cause = f"{path} has no complete set of .safetensors weights."
            raise Refused(cause, "Name a file, or the folder of that one component.")
        files = [path / name for name in weights.files]
    else:
        files = _shards_of(path)
        path = files[0]
    try:
        states = tuple((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files))
    except OSError as error:
        raise Refused(f"Could not read {path}: {error.strerror}.", "Check the path.") from error
    with collector_paused():
        return _contents(path, tuple(files), states)


def _shards_of(path: Path) -> list[Path]:
    if not (shard := SHARD.search(path.name)) or not path.exists():
        return [path]
    # A few publishers count from 0.
    names = (SHARD.sub(f"-{n:05}-of-{shard[2]}", path.name) for n in range(int(shard[2]) + 1))
    zeroth, *files = map(path.with_name, names)
    if zeroth.exists():
        files = [zeroth, *files[:-1], *filter(Path.exists, files[-1:])]
    if lacking := [file.name for file in files if not file.exists()]:
        more = f" and {len(lacking) - 1} more" if lacking[1:] else ""
        raise Refused(
            f"{path} is one of {len(files)} shards, and its folder lacks {lacking[0]}{more}.",
            "Download all of the shards into one folder.",
        )
    return files or [path]


@functools.lru_cache(_REMEMBERED_FILES)
def _contents(path: Path, files: tuple[Path, ...], _states: object) -> Contents:
    """Recognise the files. `_states`, their sizes and times, is only there to key the cache."""
    headers = [read_model_header(file) for file in files]
    header, *shards = headers
    for shard in shards:
        header = replace(header, tensors=header.tensors | shard.tensors)
    try:
        networks = tuple(
            _measure(header, headers, layout, prefix)
            for layout in layouts().values()
            for prefix in _prefixes(header, layout)
        )
    except LookupError as error:
        raise damaged(path) from error
    if shards and path not in files:
        networks = tuple(replace(network, folder=path) for network in networks)
    return Contents(
        path,
        networks,
        is_adapter=not networks and any(mark in header.listing for mark in _ADAPTER_MARKS),
        # diffusers ignores these marks, and would train on the wrong target.
        predicts_v="v_pred" in header.tensors
        or header.metadata.get("modelspec.prediction_type") == "v",
        has_zero_terminal_snr="ztsnr" in header.tensors,
        variant=header.metadata.get(VARIANT_KEY) or _marked_variant(header, networks),
        is_marked_distilled=DISTILLED_KEY in header.metadata
        or says_distilled(header.metadata.get("modelspec.architecture", "")),
    )


def _marked_variant(header: Header, networks: tuple[Network, ...]) -> str | None:
    marked = (
        f"{network.layout.name}/{variant}"
        for network in networks
        for variant, mark in network.layout.variant_marks.items()
        if header.tensors.keys() & {mark, network.prefix + mark}
    )
    return next(marked, None)


def _prefixes(header: Header, layout: Layout) -> list[str]:
    """Return the prefix of each such network in the file."""
    if layout.architecture not in (None, header.metadata.get(ARCHITECTURE_KEY)):
        return []
    first, *others = layout.has
    found = next(filter(None, (list(_prefixes_of(header, name)) for name in first.split("|"))), [])
    if found and any(text in header.listing for text in layout.lacks):
        return []
    return [prefix for prefix in found if all(_shape(header, prefix, name) for name in others)]


def _prefixes_of(header: Header, name: str) -> Iterator[str]:
    text, place = header.listing, 0
    while (place := text.find(f"{name}\n", place + 1)) > 0:
        if text[place - 1] in ".\n":
            yield text[text.rfind("\n", 0, place) + 1 : place]


def _shape(header: Header, prefix: str, names: str) -> list[int]:
    present = (prefix + name for name in names.split("|") if prefix + name in header.tensors)
    return next((header.tensors[name]["shape"] for name in present), [])


def _measure(header: Header, shards: Sequence[Header], layout: Layout, prefix: str) -> Network:
    """Measure a network. `header` lists the tensors of all the `shards`."""
    try:
        packed, unreadable = packed_weights(shards, prefix), None
    except UnreadableQuantization as error:
        packed, unreadable = {}, error.what
    if packed:
        # Two codes may share a byte, so the file's shapes are not the weights'.
        shapes = {name: {"shape": list(tensor.shape)} for name, tensor in packed.items()}
        header = replace(header, tensors=header.tensors | shapes)

    def count(stack: str) -> int:
        return next(n for n in itertools.count() if f"\n{prefix}{stack}.{n}." not in header.listing)

    sizes = {
        key: next(iter(_shape(header, prefix, name)[axis:]), None)
        for key, (name, axis, *_) in layout.sizes.items()
    }
    fitted: Config = {key: count(stack) for key, stack in layout.counts.items()}
    blocks = range(max(fitted.values(), default=0))
    for key, name in layout.members.items():
        fitted[key] = [n for n in blocks if prefix + name.format(n) in header.tensors]
    fitted |= {key: prefix + name in header.tensors for key, name in layout.flags.items()}
    if layout.decoder_input:
        fitted["decoder_width"] = _shape(header, prefix, layout.decoder_input)[0]

    def marked(marks: dict[str, str]) -> str | None:
        found = (name for name in marks if header.tensors.keys() & {name, prefix + name})
        return next(map(marks.get, found), None)

    files = tuple(shard.path for shard in shards)
    obstacle, relative = marked(layout.refused) or unreadable, marked(layout.relatives)
    quantization = title_of(packed.values())
    return Network(files, prefix, layout, sizes, fitted, obstacle, relative, None, quantization)
