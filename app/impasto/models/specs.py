"""Family specs: all that is known of a family without loading torch."""

import functools
import json
import tomllib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from impasto.settings.clip_lengths import ClipLengths
from impasto_resources import FAMILIES
from impasto_system.errors import Refused

# kohya's form stores alpha beside the factors. The folded one multiplies it into them.
AdapterForm = Literal["kohya", "folded"]
Config = dict[str, Any]
# Regular expressions, of which one must match a layer's whole name in diffusers.
Patterns = tuple[str, ...]
# The caption tokens that CLIP reads at once, beside its start and end marks.
CLIP_CHUNK = 75


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Components(_Spec):
    """The model's components, by their names in its `model_index.json`."""

    denoiser: str
    autoencoder: str | None = None
    text: tuple[str, ...] = ()
    # Which of those holds the vocabulary of `text_encoder`.
    tokenizer: str = "tokenizer"
    # The text encoders that can be trained: each one's name in an exported file, and its component.
    trainable_text: dict[str, str] = {}
    # The components that encode a source image, besides the VAE.
    vision: tuple[str, ...] = ()
    # Denoisers of one shape that share out the noise levels: each one's name in an exported
    # file, and its component. The first is `denoiser`.
    experts: dict[str, str] = {}

    @property
    def denoisers(self) -> list[str]:
        return [*self.experts.values()] or [self.denoiser]

    def names(self) -> list[str]:
        names = (*self.denoisers, self.autoencoder, *self.text, *self.vision, "scheduler")
        return [name for name in names if name]


class ConditioningSpec(_Spec):
    """The source image that a model is conditioned on."""

    kind: Literal["first_frame", "before"]
    # The model also works without one.
    optional: bool = False
    # Whether the text encoder sees the image too.
    shown_to_text: bool = False
    # Whether an edit can have further references, after its before picture.
    takes_several: bool = False


class Unsupported(_Spec):
    """A value in the denoiser's config that marks a look-alike."""

    key: str
    value: int
    what: str
    # Whether a config without the key has that value.
    is_default: bool = False


class TimeTable(_Spec):
    """What a pruned model has in place of its time embedder. diffusers has no such layer."""

    name: str
    shape: tuple[int, int]
    replaces: str
    # The last part of the names of the layers that take its rows. Like it, they stay in fp32.
    read_by: str


class ExportSpec(_Spec):
    """How an adapter file names its layers, and what its header calls the family."""

    form: AdapterForm
    prefix: str = "transformer"
    # Layers are named as in the publisher's single file, and not as in diffusers.
    original_names: bool = False
    # The file has the publisher's layers, with query, key and value as one: ComfyUI knows no other.
    fuses: bool = False
    architecture: str
    implementation: str
    base_version: str
    # The adapter kinds that diffusers loads from our files. ComfyUI applies them all.
    diffusers_loads: tuple[str, ...] = ("lora",)


class ForeignSpec(_Spec):
    """The layers that other trainers' adapters may have, beyond `adapted_layers`."""

    # Layer patterns like `adapted_layers`, by their label in an import's report. One layer may
    # stand for several that no filter is likely to tell apart.
    kinds: dict[str, Patterns] = {}
    other_layers: Patterns = ()
    # Layers exported under two names: ComfyUI knows only the publisher's, diffusers only its own.
    written_twice: str = ""
    # The text encoders' layers, which begin with te1, te2 or te3.
    text_layers: str = ""
    # A UNet's cross-attention input width, which is all that tells SD1.5 from SDXL.
    text_width: int | None = None
    # Whether a file that fits another family just as well is taken to be that one's.
    gives_way: bool = False


class CatalogModel(_Spec):
    name: str
    title: str
    # One short line for the list of models.
    good_for: str
    hub_id: str
    licence: str
    download_gib: float
    gated: bool = False
    variant: str | None = None
    # Whether it is the few-step model that the family's `distilled` describes.
    is_distilled: bool = False
    # Whether others trained it on from the base. Its encoders then cannot stand in for the base's.
    is_fine_tune: bool = False


class UnhostedModel(_Spec):
    """A model that its publisher does not keep on Hugging Face, so the user has to bring it."""

    name: str
    title: str
    good_for: str
    licence: str
    page: str


class Habits(_Spec):
    """How a fine-tune is prompted and sampled, and so any merge that is named after it."""

    # A regular expression for the model's name, as `names.words` splits it.
    named: str
    # What the prompts that Impasto writes begin with.
    quality_tags: str
    sample: Config


class DistilledSpec(_Spec):
    """The publisher's few-step model, which has the same layers as the base."""

    title: str
    # Its name in a file's header, if that is not the base's.
    architecture: str | None = None
    # Keys of the denoiser's config. A distilled model that has one set descends from another.
    lacks: tuple[str, ...] = ()
    # Its sample settings, and how its scheduler's config differs from the base's.
    sample: Config
    scheduler: Config = {}
    # OWNER/REPOSITORY/FILE on Hugging Face. Without an adapter, the model only draws.
    training_adapter: str | None = None


class Footprint(_Spec):
    """The size and cost of the published architecture. Weights are counted in millions."""

    # The weights in the blocks' linear layers, which can be quantized and swapped.
    block_weights: float
    # The largest of those blocks, which block swap must have room for.
    largest_block: float
    other_weights: float
    # Those three for a full fine-tune, which loads the denoiser's `idle_layers` to write them out.
    with_idle_layers: dict[str, float] = {}
    adapter_weights_per_rank: float
    # The `foreign.kinds` that `adapter.extra_layers` can add. Their patterns must be complete.
    extra_weights_per_rank: dict[str, float] = {}
    text_weights: float
    # The rest is for one picture of 1024 x 1024, measured with `impasto bench`.
    tflop: float
    # The share of `tflop` that is spent on text, and so does not shrink with the image.
    text_share: float = 0
    # Activations in 16 bits: eager, compiled, and with gradient checkpointing of all blocks.
    kept_gib: float
    compiled_gib: float
    recomputed_gib: float
    # None where there is nothing worth compiling.
    compile_seconds: float | None = None
    # The part of `tflop` that is attention between picture tokens, and grows with their square.
    attention_share: float = 0
    # The part of `recomputed_gib` that is the blocks' inputs, which can wait in RAM.
    inputs_gib: float = 0
    # What checkpointed blocks hold with `keep_attention`. As much as their inputs, unless set.
    attention_gib: float | None = None
    # The part of a batch's time that goes to starting kernels, whatever its size and the card.
    overhead_ms: float = 15
    # The share of the text encoders that stays in VRAM during block swap.
    text_resident: float = 0.12
    # VRAM for the VAE to encode in 16 bits, per megapixel of an image or of a clip's frame size.
    autoencoder_gib: float = 1.5


class FamilySpec(_Spec):
    """A family's `spec.toml`, or that file with one of its `[variants.NAME]` laid over it."""

    name: str
    variant: str | None = None
    # Values that mark the variant, under "index.KEY" or "COMPONENT.KEY". The last match wins.
    when: dict[str, Any] = {}
    # How the variant differs from `configs/`: changed values, under "index" or a component's name.
    # A component that is another network altogether has its config in `configs-VARIANT/`.
    blueprint: dict[str, dict[str, Any]] = {}
    title: str
    # The diffusers classes by which a model's folder is recognised. No two families share one.
    pipelines: tuple[str, ...]
    objective: Literal["diffusion", "flow"]
    # A bucket's sides are multiples of this many pixels.
    bucket_step: int
    # The default run has this many steps times the square root of the batches in an epoch.
    step_budget: int
    unsupported: tuple[Unsupported, ...] = ()
    components: Components
    source: ConditioningSpec | None = None
    # The VAE's temporal compression. None for an image model.
    frame_step: int | None = None
    # The frames of the shortest clip, and the latent frames that those and each step become.
    first_frames: int = 1
    first_latents: int = 1
    step_latents: int = 1
    # Where tokens can be split across GPUs: the denoiser's config key for its attention heads.
    split_heads: str | None = None
    # False where the bundled vocabulary is a substitute. `vocabularies.py` gives the real one.
    has_own_vocabulary: bool = True
    # Whether the components' classes and the scheduler are those in `configs/`, whatever a folder
    # has. A modular pipeline may have no scheduler, and a whole processor as its tokenizer.
    loads_as_bundled: bool = False
    # The publisher's folder for a component, where the folder of its own name holds something else.
    subfolders: dict[str, str] = {}
    # Parts with the shapes of another model's, each with a pattern that a file's name in lower
    # case must match for it to be taken unasked. Variants that have these share no downloads.
    own_parts: dict[str, str] = {}
    # The most tokens of a caption that the model reads.
    caption_tokens: int = 0
    # How many of a vision-language encoder's text layers are read. Later ones are not loaded.
    text_depth: int | None = None
    # By component, a pattern for the last part of the names of layers and weights that the family
    # never runs. A frozen component is loaded without them.
    idle_layers: dict[str, str] = {}
    # What every new run says of the model.
    notice: str | None = None
    # Whether the published weights overflow in fp16.
    overflows_fp16: bool = False
    # The name of a large position table that is in the file, only added, and the only buffer.
    position_table: str | None = None
    time_table: TimeTable | None = None
    # The family's default settings, as in a config file.
    recipe: dict[str, dict[str, Any]]
    export: ExportSpec
    footprint: Footprint
    # The layers that get an adapter. They are listed without torch, so a family with a layout
    # may use only whole words, `\.`, `\d+` for a block's number, and unnested `(a|b)`.
    adapted_layers: Patterns = ()
    foreign: ForeignSpec = ForeignSpec()
    # For each component, how its names begin in an all-in-one checkpoint.
    single_file: dict[str, str] = {}
    # What can be downloaded by name. No two families share a name or a hub id.
    models: tuple[CatalogModel, ...]
    unhosted: tuple[UnhostedModel, ...] = ()
    # The first that matches applies.
    habits: tuple[Habits, ...] = ()
    # OWNER/REPOSITORY/FILE on Hugging Face, for a base model whose training is unstable without it.
    training_adapter: str | None = None
    distilled: DistilledSpec | None = None
    # Distilled versions with no known training adapter, which are refused without asking the hub.
    distilled_ids: tuple[str, ...] = ()
    # Smaller random models: by size and component, the values that differ from the published ones.
    sizes: dict[str, dict[str, Config]]

    @property
    def full_name(self) -> str:
        return f"{self.name}/{self.variant}" if self.variant else self.name

    @property
    def config_folders(self) -> list[Path]:
        """The folders of bundled configs. A file in a later one replaces an earlier one's."""
        folders = (FAMILIES / self.name / name for name in ("configs", f"configs-{self.variant}"))
        return [*filter(Path.is_dir, folders)]

    @property
    def base_model(self) -> CatalogModel:
        """The variant's first model in the catalog, or the family's if it comes only as files."""
        own = (model for model in self.models if model.variant == self.variant)
        return next(own, self.models[0])

    def with_idle_layers(self) -> Self:
        """Return the spec with the footprint of the whole denoiser."""
        whole = self.footprint.model_copy(update=self.footprint.with_idle_layers)
        return self.model_copy(update={"footprint": whole})

    def architecture(self, is_distilled: bool) -> str:
        """Return what ModelSpec calls the base, or the family's few-step model."""
        own = self.distilled.architecture if is_distilled and self.distilled else None
        return own or self.export.architecture

    @property
    def clip_lengths(self) -> ClipLengths:
        step = self.frame_step or 1
        return ClipLengths(step, self.first_frames, self.step_latents, self.first_latents)

    def continues_first_frames(self, is_asked_to: bool | None) -> bool:
        if self.source is None or self.source.kind != "first_frame":
            return False
        return not self.source.optional or bool(is_asked_to)


def overlay(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Merge two tables recursively. The values in `over` win."""
    return under | {
        key: overlay(under[key], value)
        if isinstance(value, dict) and isinstance(under.get(key), dict)
        else value
        for key, value in over.items()
    }


@functools.cache
def all_specs() -> dict[str, FamilySpec]:
    """Read every family, each followed by its variants as FAMILY/VARIANT."""
    specs = []
    for path in sorted(FAMILIES.glob("*/spec.toml")):
        values = tomllib.loads(path.read_text(encoding="utf-8"))
        values["name"] = path.parent.name
        variants = values.pop("variants", {})
        specs.append(FamilySpec(**values))
        specs += [
            FamilySpec(**overlay(values, own), variant=name) for name, own in variants.items()
        ]
    return {spec.full_name: spec for spec in specs}


def family_specs() -> dict[str, FamilySpec]:
    return {name: spec for name, spec in all_specs().items() if not spec.variant}


def family_spec(name: str) -> FamilySpec:
    """Find a spec by a family's name, FAMILY/VARIANT, or the name of a catalog model."""
    specs = {model.name: spec for model, spec in _catalog()} | all_specs()
    if name not in specs:
        raise Refused(f"There is no family {name!r}.", f"Use one of {', '.join(all_specs())}.")
    return specs[name]


def variants_of(family: str) -> list[FamilySpec]:
    """List the family's own spec, and then its variants."""
    return [spec for spec in all_specs().values() if spec.name == family]


def catalog_models() -> dict[str, CatalogModel]:
    return {model.name: model for spec in family_specs().values() for model in spec.models}


def unhosted_models() -> dict[str, tuple[UnhostedModel, FamilySpec]]:
    return {each.name: (each, spec) for spec in family_specs().values() for each in spec.unhosted}


def training_adapters() -> set[str]:
    """Return the known training adapters, each as OWNER/REPOSITORY/FILE."""
    models = (each for spec in all_specs().values() for each in (spec, spec.distilled))
    return {each.training_adapter for each in models if each and each.training_adapter}


def spec_of_catalog_model(hub_id: str) -> FamilySpec | None:
    return next((spec for model, spec in _catalog() if model.hub_id == hub_id), None)


def _catalog() -> list[tuple[CatalogModel, FamilySpec]]:
    specs = all_specs().values()
    return [(each, spec) for spec in specs for each in spec.models if each.variant == spec.variant]


def blueprint_config(spec: FamilySpec, size: str, component: str) -> Config:
    """Return a bundled config: the published one for the size `full`, else one of `sizes`."""
    return _blueprint_config(spec.full_name, size, component)


@functools.cache
def _blueprint_config(family: str, size: str, component: str) -> Config:
    spec = all_specs()[family]
    if component in spec.components.denoisers:
        component = spec.components.denoiser
    file = "model_index.json" if component == "index" else f"{component}/config.json"
    changes = overlay(spec.blueprint, spec.sizes.get(size, {})).get(component, {})
    paths = [folder / file for folder in spec.config_folders]
    path = paths[-1] if paths[-1].exists() else paths[0]
    return overlay(json.loads(path.read_bytes()), changes)
