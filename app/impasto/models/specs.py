"""Family specs: all that is known of a family without loading torch."""

import functools
import tomllib
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from impasto_resources import FAMILIES
from impasto_system.errors import Refused

AdapterForm = Literal["kohya", "folded"]


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Components(_Spec):
    """Names in the model's `model_index.json`."""

    denoiser: str
    autoencoder: str | None = None
    text: tuple[str, ...] = ()
    # The text encoders that can be trained: each one's name in an exported file, and its component.
    trainable_text: dict[str, str] = {}
    # What looks at a source picture, besides the autoencoder.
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
    """The picture that a model starts from."""

    kind: Literal["first_frame", "before"]
    # The model also works without one.
    optional: bool = False
    # The text encoder looks at it too.
    shown_to_text: bool = False


class Unsupported(_Spec):
    """A value in the denoiser's config that marks a look-alike."""

    key: str
    value: int
    what: str


class ExportSpec(_Spec):
    form: AdapterForm
    architecture: str
    implementation: str
    base_version: str
    # The adapter kinds that diffusers loads from our files. ComfyUI applies them all.
    diffusers_loads: tuple[str, ...] = ("lora",)


class CatalogModel(_Spec):
    name: str
    title: str
    hub_id: str
    licence: str
    download_gib: float
    gated: bool = False
    variant: str | None = None


class Footprint(_Spec):
    """Of the published architecture. Weights are counted in millions."""

    # In the linear layers of the blocks: those that can be quantised and streamed.
    block_weights: float
    largest_block: float
    other_weights: float
    adapter_weights_per_rank: float
    text_weights: float
    # The rest is for one picture of 1024 x 1024, measured with `impasto bench`.
    tflop: float
    # The part of that which is text, and so does not shrink with the picture.
    text_share: float = 0
    # Activations in 16 bits: with no block recomputed, the same compiled, and with all recomputed.
    kept_gib: float
    compiled_gib: float
    recomputed_gib: float
    # None where there is nothing worth compiling.
    compile_seconds: float | None = None
    # The part of `tflop` that is attention between picture tokens, and grows with their square.
    attention_share: float = 0
    # The part of `recomputed_gib` that is the blocks' inputs, which can wait in RAM.
    inputs_gib: float = 0
    # The share of the text encoders that stays on the card when they are streamed.
    text_resident: float = 0.12
    # To encode a megapixel in 16 bits; of a clip, for a model of video.
    autoencoder_gib: float = 1.5


class FamilySpec(_Spec):
    """A file's `[variants.NAME]` tables are laid over the rest of it, each making a spec."""

    name: str
    variant: str | None = None
    # Values that mark the variant, under "index.KEY" or "COMPONENT.KEY". The last match wins.
    when: dict[str, Any] = {}
    # "index" or a component, then the values in which the variant differs from the blueprint.
    blueprint: dict[str, dict[str, Any]] = {}
    title: str
    pipelines: tuple[str, ...]
    objective: Literal["diffusion", "flow"]
    bucket_step: int
    # The default run has this many steps times the square root of the batches in an epoch.
    step_budget: int
    unsupported: tuple[Unsupported, ...] = ()
    components: Components
    source: ConditioningSpec | None = None
    # Frames that the autoencoder folds into one. None for a model of stills.
    frame_step: int | None = None
    # Where tokens can be split across GPUs: the denoiser's config key for its attention heads.
    split_heads: str | None = None
    # False where the blueprint's vocabulary is a stand-in. `vocabularies.py` gives the real one.
    has_own_vocabulary: bool = True
    # The most that are read of a caption, where that is not what its kind of encoder usually reads.
    caption_tokens: int | None = None
    # Its published weights give values past that type's range.
    overflows_fp16: bool = False
    # The denoiser's only buffer, where that is a large table that its file holds and it only adds.
    position_table: str | None = None
    recipe: dict[str, dict[str, Any]]
    export: ExportSpec
    footprint: Footprint
    # The layers that can be adapted, to check filters without torch. Braces hold alternatives:
    # {a,b}, or numbers from the denoiser's config, as `adapter_layers.layer_names` explains.
    layers: tuple[str, ...] = ()
    # For each component, how its names begin in an all-in-one checkpoint.
    single_file: dict[str, str] = {}
    models: tuple[CatalogModel, ...]
    # The publisher's distilled versions, which are refused without asking the hub.
    distilled_ids: tuple[str, ...] = ()
    # Size, then component, then the config values that differ from the published ones.
    standin: dict[str, dict[str, dict[str, Any]]]

    @property
    def full_name(self) -> str:
        return f"{self.name}/{self.variant}" if self.variant else self.name

    @property
    def base_model(self) -> CatalogModel:
        """The variant's first model in the catalog."""
        return next(model for model in self.models if model.variant == self.variant)

    def continues_first_frames(self, is_asked_to: bool | None) -> bool:
        if self.source is None or self.source.kind != "first_frame":
            return False
        return not self.source.optional or bool(is_asked_to)


def overlay(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Tables are joined at every depth."""
    return under | {
        key: overlay(under[key], value)
        if isinstance(value, dict) and isinstance(under.get(key), dict)
        else value
        for key, value in over.items()
    }


@functools.cache
def all_specs() -> dict[str, FamilySpec]:
    """Every family, each followed by its variants as FAMILY/VARIANT."""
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
    """By a family's name, FAMILY/VARIANT, or the name of a catalog model."""
    for spec in all_specs().values():
        models = [model.name for model in spec.models if model.variant == spec.variant]
        if name == spec.full_name or (name in models and name not in all_specs()):
            return spec
    raise Refused(f"There is no family {name!r}.", f"Use one of {', '.join(all_specs())}.")


def catalog_models() -> dict[str, CatalogModel]:
    return {model.name: model for spec in family_specs().values() for model in spec.models}


def spec_of_catalog_model(hub_id: str) -> FamilySpec | None:
    for spec in all_specs().values():
        if any(model.hub_id == hub_id and model.variant == spec.variant for model in spec.models):
            return spec
    return None
