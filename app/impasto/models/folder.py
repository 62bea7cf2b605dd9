"""A model on disk in diffusers' layout: its family, its configs and its weight files."""

import contextlib
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from impasto.models.layouts import Network
from impasto.models.specs import FamilySpec, all_specs, family_specs
from impasto.models.tensors import StoredTensor, read_header, stored_tensors
from impasto.settings.values import listed
from impasto_system.documents import load_json
from impasto_system.errors import Refused
from impasto_system.files import write_atomically
from impasto_system.home import cache_folder

_WEIGHT_FILE = re.compile(
    r"(?:diffusion_pytorch_model|pytorch_model|model)(?:\.(?P<early>fp16|bf16))?"
    r"(?:-\d+-of-(?P<shards>\d+))?(?:\.(?P<late>fp16|bf16))?\.(?P<kind>safetensors|bin)"
)


@dataclass(frozen=True)
class Weights:
    files: tuple[str, ...]
    variant: str | None
    is_safetensors: bool


def choose_weights(names: Iterable[str], *, smallest: bool = False) -> Weights | None:
    """The best complete set: safetensors first, then full precision unless `smallest`."""
    sets: dict[tuple[str, str | None, int], list[str]] = {}
    for name in sorted(names):
        if match := _WEIGHT_FILE.fullmatch(name):
            identity = match["kind"], match["early"] or match["late"], int(match["shards"] or 1)
            sets.setdefault(identity, []).append(name)
    complete = [
        Weights(tuple(files), variant, kind == "safetensors")
        for (kind, variant, shards), files in sets.items()
        if len(files) >= shards
    ]
    return max(
        complete, key=lambda w: (w.is_safetensors, bool(w.variant) == smallest), default=None
    )


INDEX = "model_index.json"
# A modular pipeline has the second in place of the first.
INDEXES = (INDEX, "modular_model_index.json")
# Configs, vocabularies and chat templates.
SMALL_FILES = (".json", ".txt", ".model", ".jinja")
# In the index of a stand-in, whose weights are drawn when it is loaded.
RANDOM_WEIGHTS = "_impasto_random_weights"
# In the index of a folder that we wrote, whose sizes may not tell its variant.
VARIANT = "_impasto_variant"
_DOWNLOAD_AGAIN = "Download or copy the model again, whole."


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    index: dict[str, Any]
    spec: FamilySpec
    # The file that was given as the model, and what it says of the scheduler.
    checkpoint: Path | None = None
    scheduler: dict[str, Any] = field(default_factory=dict)
    # Some of those values were taken from its name.
    is_noise_guessed: bool = False
    # Components that lie elsewhere: those with weights, and tokenizers.
    parts: dict[str, Network] = field(default_factory=dict)
    folders: dict[str, Path] = field(default_factory=dict)
    # What each is called of those that a model file came without.
    missing: dict[str, str] = field(default_factory=dict)
    # Why files that look like those were not taken, each as a sentence.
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
                model = cls(path, index, spec)
                variants = [each for each in all_specs().values() if each.name == spec.name]
                if fitting := [each for each in variants if model._is(each)]:
                    return cls(path, index, fitting[-1])
                cause = f"{path} holds {index.get(VARIANT)!r}, a variant that this Impasto lacks."
                raise Refused(cause, "Update Impasto to open it.")
        raise Refused(
            f"{path} holds a {index.get('_class_name')}, which Impasto cannot train.",
            f"It trains {', '.join(spec.title for spec in family_specs().values())}.",
        )

    def _is(self, variant: FamilySpec) -> bool:
        if (named := self.index.get(VARIANT)) is not None:
            return bool(named == variant.full_name)

        model = replace(self, spec=variant)

        def read(place: str, key: str) -> Any:
            # A download has the index before it has any config.
            with contextlib.suppress(Refused):
                return (self.index if place == "index" else model.config(place)).get(key)

        return all(read(*key.split(".")) == value for key, value in variant.when.items())

    @property
    def has_random_weights(self) -> bool:
        return RANDOM_WEIGHTS in self.index

    @property
    def holds_its_weights(self) -> bool:
        return not (self.has_random_weights or self.checkpoint)

    def holds(self, component: str) -> bool:
        """Whether its weights are in this folder."""
        return self.holds_its_weights and component not in self.parts

    def class_of(self, component: str) -> tuple[str, str]:
        """The library and the name of a component's class."""
        match self.index.get(component):
            case ["diffusers" | "transformers" as library, str(name), *_]:
                return library, name
        raise Refused(f"The index of {self.path} names no usable {component}.", _DOWNLOAD_AGAIN)

    def has_weights(self, component: str) -> bool:
        return not re.search("Tokenizer|Scheduler|Processor", self.class_of(component)[1])

    def folder_of(self, component: str) -> Path:
        folder = self.folders.get(component, self.path / component)
        # The oldest pixel models keep all their files side by side.
        return self.path if not folder.is_dir() and not self.spec.components.text else folder

    def config(self, component: str) -> dict[str, Any]:
        if component == "scheduler":
            return _read_json(self.folder_of(component) / "scheduler_config.json") | self.scheduler
        config = _read_json(self._config_file(component))
        return self.parts[component].fit(config) if component in self.parts else config

    def _config_file(self, component: str) -> Path:
        """Experts have one shape, so one's config serves another that is not downloaded."""
        experts = all_specs()[self.spec.full_name].components.experts.values()
        names = (component, *(experts if component in experts else ()))
        files = [self.folder_of(name) / "config.json" for name in names]
        return next((file for file in files if file.is_file()), files[0])

    def pixel_side(self) -> int:
        """Of the pictures that a model with no autoencoder draws."""
        size = self.config(self.spec.components.denoiser).get("sample_size") or 64
        return min((side for side in listed(size) if isinstance(side, int)), default=64)

    def weights(self, component: str) -> Weights:
        folder = self.folder_of(component)
        weights = choose_weights(file.name for file in folder.glob("*") if file.is_file())
        if weights is None:
            raise Refused(f"{folder} has no complete set of weights.", _DOWNLOAD_AGAIN)
        return weights

    def stored_pieces(self, component: str) -> list[StoredTensor]:
        """Empty if it is missing, pickled or random. `check_complete` finds a folder's faults."""
        if part := self.parts.get(component):
            found = [stored_tensors(read_header(file), part.prefix) for file in part.files]
        else:
            found = []
            with contextlib.suppress(Refused):
                names = self.weights(component).files if self.holds(component) else ()
                found = [
                    stored_tensors(read_header(self.folder_of(component) / name)) for name in names
                ]
        return [piece for pieces in found for piece in pieces.values()]

    def check_supported(self) -> None:
        config = self.config(self.spec.components.denoiser)
        for marker in self.spec.unsupported:
            if config.get(marker.key) == marker.value:
                raise Refused(
                    f"{self.path} is {marker.what}, which Impasto cannot train.",
                    f"Use an ordinary {self.spec.title} model.",
                )
        scheduler = str(self.config("scheduler").get("_class_name"))
        if self.spec.objective == "diffusion" and re.match("EDM|FlowMatch|Cosine", scheduler):
            raise Refused(
                f"{self.path} was trained with other noise than {self.spec.title}: its scheduler "
                f"is {scheduler}.",
                f"Use an ordinary {self.spec.title} model.",
            )

    def lack(self) -> Refused:
        """What to say of the `missing` components."""
        own = {self.spec.components.autoencoder: "model.vae", "tokenizer": "model.tokenizer"}
        keys = dict.fromkeys(own.get(name, "model.text_encoders") for name in self.missing)
        return Refused(
            f"{self.checkpoint} has no {' and no '.join(self.missing.values())}, "
            + " ".join(("and none that fits was found on this computer.", *self.passed_over)),
            "Add ComfyUI's or Forge's folder with `impasto models add`, or set "
            f"{' and '.join(keys)}."
            + " A VAE is found only if its name says whose it is."
            * ("model.vae" in keys),
        )

    def check_complete(self) -> None:
        if self.missing:
            raise self.lack()
        for component in self.spec.components.names():
            folder = self.folder_of(component)
            if "Tokenizer" in self.class_of(component)[1]:
                check_vocabulary(folder)
                continue
            if "Processor" not in self.class_of(component)[1]:
                self.config(component)
            if self.has_weights(component) and self.holds(component):
                for name in self.weights(component).files:
                    _check_weight_file(folder / name)
                if len(self.weights(component).files) > 1:
                    _check_shard_names(folder)

    def fingerprint(self, components: tuple[str, ...]) -> str:
        """A digest of the components' content, wherever they lie."""
        digest = hashlib.sha256()
        for component in components:
            if part := self.parts.get(component):
                # The folder's own weights, if it has any, are not used.
                used_files = (self.folder_of(component) / "config.json", *part.files)
                digests = " ".join(map(_remembered_digest, used_files))
                digest.update(f"{component} {part.prefix} {digests}\n".encode())
                continue
            files = sorted(file for file in self.folder_of(component).iterdir() if file.is_file())
            if self.has_weights(component) and self.holds_its_weights:
                used = {"config.json", *self.weights(component).files}
                files = [file for file in files if file.name in used]
            for file in files:
                digest.update(f"{component}/{file.name} {_remembered_digest(file)}\n".encode())
        return digest.hexdigest()

    def weight_digests(self) -> dict[str, str]:
        """Returns a digest of each component's weight files, whatever their names or configs.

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

    def weight_files(self, component: str) -> list[Path]:
        if part := self.parts.get(component):
            return [*part.files]
        if not (self.holds(component) and self.has_weights(component)):
            return []
        return [self.folder_of(component) / name for name in self.weights(component).files]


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


def check_vocabulary(folder: Path) -> None:
    # Given no vocabulary, transformers builds an empty tokenizer and says nothing.
    forms = (["tokenizer.json"], ["spiece.model"], ["vocab.json", "merges.txt"])
    if not any(all((folder / name).is_file() for name in form) for form in forms):
        raise Refused(f"{folder} has no vocabulary.", _DOWNLOAD_AGAIN)


def _check_shard_names(folder: Path) -> None:
    """The libraries open what the index names, and older ones do so wherever that leads."""
    for index in folder.glob("*.index*.json"):
        shards = _read_json(index).get("weight_map")
        for name in map(str, shards.values() if isinstance(shards, dict) else ()):
            if re.search(r"[/\\:]", name):
                raise Refused(f"{index} names a file outside its folder: {name}.", _DOWNLOAD_AGAIN)


def _check_weight_file(path: Path) -> None:
    if path.suffix != ".safetensors":
        return
    read_header(path)
    try:
        with safe_open(path, framework="numpy", backend="pread"):
            pass
    except (SafetensorError, OSError) as error:
        raise Refused(
            f"{path} is cut off or is not a weights file ({error}).",
            f"{_DOWNLOAD_AGAIN} A git clone needs Git LFS.",
        ) from error


def _remembered_digest(file: Path) -> str:
    """Hashing gigabytes takes a while, so it is done once for each state of a file."""
    stat = file.stat()
    state = (file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    note = cache_folder() / "digests" / hashlib.sha256(ascii(state).encode()).hexdigest()
    if note.is_file() and len(remembered := note.read_text("latin-1")) == 64:
        return remembered
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    write_atomically(note, digest, durable=False)
    return digest
