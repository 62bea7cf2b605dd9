"""A model on disk in diffusers' layout: its family, its configs and its weight files."""

import contextlib
import hashlib
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from impasto.models.key_map import KeyMap
from impasto.models.layouts import Network, layouts
from impasto.models.names import model_name
from impasto.models.quantized.files import locate_network
from impasto.models.quantized.packed import PackedTensor
from impasto.models.specs import (
    FamilySpec,
    all_specs,
    blueprint_config,
    family_specs,
    overlay,
    variants_of,
)
from impasto.models.tensors import StoredTensor, locate_weights, read_header
from impasto.settings.values import as_list
from impasto_resources import FAMILIES
from impasto_system.actions import action
from impasto_system.documents import load_json
from impasto_system.errors import Refused
from impasto_system.files import write_atomically
from impasto_system.home import cache_folder

INDEX = "model_index.json"
# A modular pipeline has modular_model_index.json instead.
INDEXES = (INDEX, "modular_model_index.json")
# Configs, vocabularies and chat templates.
SMALL_FILES = (".json", ".txt", ".model", ".jinja")
# An index key that marks a model whose weights are drawn at random when it is loaded.
RANDOM_WEIGHTS = "_impasto_random_weights"
# An index key that records the variant of a folder that we wrote, since sizes may not tell it.
VARIANT = "_impasto_variant"
# Of a processor only the tokenizer is loaded, since the rest needs torchvision.
_LOADED_AS = {"Qwen3VLProcessor": "Qwen2Tokenizer"}
_DOWNLOAD_AGAIN = "Download or copy the model again, whole."
_WEIGHT_FILE = re.compile(
    r"(?:diffusion_pytorch_model|pytorch_model|model)(?:\.(?P<early>fp16|bf16))?"
    r"(?:-\d+-of-(?P<shards>\d+))?(?:\.(?P<late>fp16|bf16))?\.(?P<kind>safetensors|bin)"
)
_hashing: dict[Path, threading.Lock] = {}


@dataclass(frozen=True)
class WeightFiles:
    """The files of one complete set of a component's weights."""

    files: tuple[str, ...]
    variant: str | None
    is_safetensors: bool


def choose_weights(names: Iterable[str], *, smallest: bool = False) -> WeightFiles | None:
    """Choose a complete set: safetensors first, then full precision unless `smallest`."""
    sets: dict[tuple[str, str | None, int], list[str]] = {}
    for name in sorted(names):
        if match := _WEIGHT_FILE.fullmatch(name):
            identity = match["kind"], match["early"] or match["late"], int(match["shards"] or 1)
            sets.setdefault(identity, []).append(name)
    complete = [
        WeightFiles(tuple(files), variant, kind == "safetensors")
        for (kind, variant, shards), files in sets.items()
        if len(files) >= shards
    ]
    return max(
        complete, key=lambda w: (w.is_safetensors, bool(w.variant) == smallest), default=None
    )


@dataclass(frozen=True)
class ModelFolder:
    """A diffusers folder, any of whose components may come from files elsewhere."""

    path: Path
    index: dict[str, Any]
    spec: FamilySpec
    # The single file that was given as the model, and its overrides of the scheduler's config.
    checkpoint: Path | None = None
    scheduler: dict[str, Any] = field(default_factory=dict)
    # Whether some of those overrides were guessed from the model's name.
    is_noise_guessed: bool = False
    # Components from outside the folder: networks in `parts`, tokenizers in `folders`.
    parts: dict[str, Network] = field(default_factory=dict)
    folders: dict[str, Path] = field(default_factory=dict)
    # The components that a model file came without, each with its title.
    missing: dict[str, str] = field(default_factory=dict)
    # One sentence for each file that resembles a missing component, on why it was rejected.
    passed_over: tuple[str, ...] = ()

    @classmethod
    def open(cls, path: Path) -> Self:
        file = next((path / name for name in INDEXES if (path / name).is_file()), None)
        if file is None:
            raise Refused(
                f"{path} is not a diffusers model folder: it has no {INDEX}.",
                "Name the folder that holds that file, or a catalog name such as sdxl.",
            )
        index = _read_json(file)
        for spec in family_specs().values():
            if index.get("_class_name") in spec.pipelines:
                variants = [cls(path, index, variant) for variant in variants_of(spec.name)]
                if fitting := [model for model in variants if model._fits_its_spec()]:
                    return fitting[-1]
                cause = f"{path} holds {index.get(VARIANT)!r}, a variant that this Impasto lacks."
                raise Refused(cause, "Update Impasto to open it.")
        raise Refused(
            f"{path} holds a {index.get('_class_name')}, which Impasto cannot train.",
            f"It trains {', '.join(spec.title for spec in family_specs().values())}.",
        )

    def _fits_its_spec(self) -> bool:
        if (named := self.index.get(VARIANT)) is not None:
            return bool(named == self.spec.full_name)

        def read(place: str, key: str) -> Any:
            try:
                return (self.index if place == "index" else self.config(place)).get(key)
            except Refused:  # A download has the index before it has any config.
                return None

        return all(read(*key.split(".")) == value for key, value in self.spec.when.items())

    @property
    def has_random_weights(self) -> bool:
        return RANDOM_WEIGHTS in self.index

    @property
    def predicts_v(self) -> bool:
        return self.config("scheduler").get("prediction_type") == "v_prediction"

    def with_prediction(self, predicts_v: bool, has_zero_terminal_snr: bool) -> Self:
        """Override the prediction type and zero terminal SNR, unless this is a flow model."""
        scheduler = {
            "prediction_type": "v_prediction" if predicts_v else "epsilon",
            "rescale_betas_zero_snr": has_zero_terminal_snr,
        }
        return replace(self, scheduler=scheduler) if self.spec.objective == "diffusion" else self

    def holds(self, component: str) -> bool:
        """Tell whether a component has weights, and they belong in this folder."""
        is_elsewhere = self.has_random_weights or self.checkpoint or component in self.parts
        return not is_elsewhere and self.has_weights(component)

    def class_of(self, component: str) -> tuple[str, str]:
        """Return the library and the name of the class that a component is loaded as."""
        spec = self.spec
        index = blueprint_config(spec, "full", "index") if spec.loads_as_bundled else self.index
        match index.get(component):
            case ["diffusers" | "transformers" as library, str(name), *_]:
                return library, _LOADED_AS.get(name, name)
            # An index may name the pipeline module of diffusers that a class began in.
            case ["ltx2", str(name), *_]:
                return "diffusers", name
        raise Refused(f"The index of {self.path} names no usable {component}.", _DOWNLOAD_AGAIN)

    def has_weights(self, component: str) -> bool:
        return not re.search("Tokenizer|Scheduler|Processor", self.class_of(component)[1])

    def subfolders(self, component: str) -> list[str]:
        """List the names that a component's folder may have, the preferred one first."""
        if own := self.spec.subfolders.get(component):
            # In a copy of the publisher's repository, the usual folder must never stand in.
            is_published = model_name(self.path) == self.spec.base_model.hub_id.partition("/")[2]
            return [own] if is_published else [own, component]
        match self.index.get(component):
            # Require an identifier, since a name that is a path could leave the model's folder.
            case [_, _, {"subfolder": str(name)}] if name.isidentifier():
                return [component, name]
        return [component]

    def folder_of(self, component: str) -> Path:
        if component == "scheduler" and self.spec.loads_as_bundled:
            return FAMILIES / self.spec.name / "configs" / component
        own = [self.path / name for name in self.subfolders(component)]
        folder = self.folders.get(component) or next(filter(Path.is_dir, own), own[0])
        # The oldest pixel models keep all their files side by side.
        return self.path if not folder.is_dir() and not self.spec.components.text else folder

    def config(self, component: str) -> dict[str, Any]:
        if component == "scheduler":
            return _read_json(self.folder_of(component) / "scheduler_config.json") | self.scheduler
        config = _read_json(self._config_file(component))
        if component == "text_encoder" and (depth := self.spec.text_depth):
            config = overlay(config, {"text_config": {"num_hidden_layers": depth}})
        return self.parts[component].fit(config) if component in self.parts else config

    def _config_file(self, component: str) -> Path:
        # Experts have one architecture, so a missing expert can use the other's config.
        experts = all_specs()[self.spec.full_name].components.experts.values()
        names = (component, *(experts if component in experts else ()))
        files = [self.folder_of(name) / "config.json" for name in names]
        return next((file for file in files if file.is_file()), files[0])

    def pixel_side(self) -> int:
        """Return the image size of a pixel-space model, which has no VAE."""
        size = self.config(self.spec.components.denoiser).get("sample_size") or 64
        return min((side for side in as_list(size) if isinstance(side, int)), default=64)

    def weights(self, component: str) -> WeightFiles:
        """Choose among the sets of weights in a component's own folder."""
        if weights := self._weights_in_folder(component):
            return weights
        cause = f"{self.folder_of(component)} has no complete set of weights."
        raise Refused(cause, _DOWNLOAD_AGAIN)

    def _weights_in_folder(self, component: str) -> WeightFiles | None:
        files = filter(Path.is_file, self.folder_of(component).glob("*"))
        return choose_weights(file.name for file in files)

    def weight_files(self, component: str) -> list[Path]:
        if part := self.parts.get(component):
            return [*part.files]
        names = self.weights(component).files if self.holds(component) else ()
        return [self.folder_of(component) / name for name in names]

    def has_tensors(self, component: str) -> bool:
        """Tell whether a component's weights are here as safetensors: not pickled, not random."""
        weights = self._weights_in_folder(component) if self.holds(component) else None
        return component in self.parts or bool(weights and weights.is_safetensors)

    def tensors(self, component: str) -> dict[str, StoredTensor]:
        """Locate each of a component's weights, by its name in diffusers or transformers."""
        if component in self.missing:
            raise self.lack()
        if part := self.parts.get(component):
            keys = KeyMap(part.layout, self.config(component))
            return keys.translate(locate_network(part.files, part.prefix))
        if not self.weights(component).is_safetensors:
            cause = f"The weights in {self.folder_of(component)} are pickled."
            raise Refused(cause, "Use a copy in .safetensors files.")
        files, layout = self.weight_files(component), layouts().get(self.spec.name)
        if layout and layout.in_folders:
            tensors, keys = locate_network(files, ""), KeyMap(layout, self.config(component))
            return (
                keys.translate(tensors) if component in self.spec.components.denoisers else tensors
            )
        tensors = locate_weights(files)
        if layout and component in layout.bundled:
            # The libraries' names for these parts have changed over the years.
            keys = KeyMap(layouts()[layout.bundled[component]], self.config(component))
            return {keys.usual(name): tensor for name, tensor in tensors.items()}
        return tensors

    def quantization(self, component: str) -> str | None:
        return self.parts[component].quantization if component in self.parts else None

    def packed_tensors(self, component: str) -> dict[str, PackedTensor]:
        """Return the quantized weights of a component that can stay as its file has them."""
        if not self.quantization(component):
            return {}
        # Experts take turns in the same layers, so all must store a weight alike.
        experts = self.spec.components.denoisers
        others = [self.tensors(n) for n in experts if n != component and component in experts]
        return {
            name: tensor
            for name, tensor in self.tensors(component).items()
            if isinstance(tensor, PackedTensor) and tensor.can_stay_packed
            if all(tensor.is_packed_as(theirs.get(name)) for theirs in others)
        }

    def check_supported(self) -> None:
        """Refuse a look-alike that the configs give away, such as an inpainting model."""
        config = self.config(self.spec.components.denoiser)
        advice = f"Use an ordinary {self.spec.title} model."
        for marker in self.spec.unsupported:
            if config.get(marker.key, marker.value if marker.is_default else None) == marker.value:
                raise Refused(f"{self.path} is {marker.what}, which Impasto cannot train.", advice)
        scheduler = str(self.config("scheduler").get("_class_name"))
        if self.spec.objective == "diffusion" and re.match("EDM|FlowMatch|Cosine", scheduler):
            cause = f"{self.path} was trained with other noise than {self.spec.title}"
            raise Refused(f"{cause}: its scheduler is {scheduler}.", advice)

    def lack(self) -> Refused:
        """Return the refusal that explains the `missing` components."""
        components = self.spec.components
        own = {components.autoencoder: "model.vae", components.tokenizer: "model.tokenizer"}
        keys = dict.fromkeys(own.get(name, "model.text_encoders") for name in self.missing)
        advice = f"Add ComfyUI's or Forge's folder to the library, or set {' and '.join(keys)}."
        if "model.vae" in keys:
            advice += " A VAE is found only if its name says whose it is."
        cause = (
            f"{self.checkpoint} has no {' and no '.join(self.missing.values())}, "
            "and none that fits was found on this computer."
        )
        add = action("add a folder", "models add", "FOLDER")
        return Refused(" ".join((cause, *self.passed_over)), advice, add)

    def check_complete(self) -> None:
        """Refuse a model that lacks a file, or has one that is cut off."""
        if self.missing:
            raise self.lack()
        for component in self.spec.components.names():
            folder, class_name = self.folder_of(component), self.class_of(component)[1]
            if "Tokenizer" in class_name:
                check_vocabulary(folder)
            elif "Processor" not in class_name:
                self.config(component)
            if self.holds(component):
                _check_weights(folder, self.weights(component))

    def fingerprint(self, components: tuple[str, ...]) -> str:
        """Return a digest of the components' files, which does not depend on their paths."""
        digest = hashlib.sha256()
        for component in components:
            if weights := self.weight_files(component):
                files = [self._config_file(component), *weights]
            else:
                # A tokenizer may share its encoder's folder.
                files = sorted(filter(Path.is_file, self.folder_of(component).iterdir()))
                files = [file for file in files if not _WEIGHT_FILE.fullmatch(file.name)]
            prefix = self.parts[component].prefix if component in self.parts else ""
            digest.update(f"{component} {prefix} {[*map(_remembered_digest, files)]}".encode())
        return digest.hexdigest()

    def weight_digests(self) -> dict[str, str]:
        """Return a digest of each component's weight files, whatever their names or configs.

        Components whose files are not on this machine are left out. Runs store these digests, so
        the way in which they are made must never change.
        """
        found = {}
        for component in self.spec.components.names():
            with contextlib.suppress(Refused, FileNotFoundError):
                if files := self.weight_files(component):
                    digests = " ".join(sorted(map(_remembered_digest, files)))
                    found[component] = hashlib.sha256(digests.encode()).hexdigest()
        return found


def has_vocabulary(folder: Path) -> bool:
    forms = (["tokenizer.json"], ["spiece.model"], ["vocab.json", "merges.txt"])
    return any(all((folder / name).is_file() for name in form) for form in forms)


def check_vocabulary(folder: Path) -> None:
    # Given no vocabulary, transformers builds an empty tokenizer and says nothing.
    if not has_vocabulary(folder):
        raise Refused(f"{folder} has no vocabulary.", _DOWNLOAD_AGAIN)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = load_json(path.read_bytes())
    except OSError as error:
        raise Refused(f"Could not read {path}: {error.strerror}.", _DOWNLOAD_AGAIN) from error
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise Refused(f"{path} is damaged: it is not a JSON object.", _DOWNLOAD_AGAIN)
    return content


def _check_weights(folder: Path, weights: WeightFiles) -> None:
    for name in weights.files:
        if weights.is_safetensors and not read_header(folder / name).is_whole:
            raise Refused(f"{folder / name} is cut off or is not a weights file.", _DOWNLOAD_AGAIN)
    if len(weights.files) == 1:
        return
    # The libraries open what the index names, and older ones do so wherever that leads.
    for index in folder.glob("*.index*.json"):
        shards = _read_json(index).get("weight_map")
        for name in map(str, shards.values() if isinstance(shards, dict) else ()):
            if re.search(r"[/\\:]", name):
                raise Refused(f"{index} names a file outside its folder: {name}.", _DOWNLOAD_AGAIN)


def _remembered_digest(file: Path) -> str:
    """Hash a file, and cache the digest until the file changes: gigabytes take a while."""
    stat = file.stat()
    state = (file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    note = cache_folder() / "digests" / hashlib.sha256(ascii(state).encode()).hexdigest()
    # A thread that wants a file which another is hashing waits for that result.
    with _hashing.setdefault(note, threading.Lock()):
        if note.is_file() and len(remembered := note.read_text("latin-1")) == 64:
            return remembered
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        write_atomically(note, digest, durable=False)
    return digest
