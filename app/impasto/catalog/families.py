"""Family specs: all that is known of a family without loading torch."""

import functools
import tomllib
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from impasto_common.errors import Refused
from impasto_resources import RESOURCES

AdapterForm = Literal["kohya", "folded"]


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Components(_Spec):
    """Names in the model's `model_index.json`."""

    denoiser: str
    autoencoder: str | None = None
    text: tuple[str, ...] = ()

    def names(self) -> list[str]:
        return [name for name in (self.denoiser, self.autoencoder, *self.text, "scheduler") if name]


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


class CatalogModel(_Spec):
    name: str
    title: str
    hub_id: str
    licence: str
    download_gib: float
    gated: bool = False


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


class FamilySpec(_Spec):
    name: str
    title: str
    pipelines: tuple[str, ...]
    objective: Literal["diffusion", "flow"]
    bucket_step: int
    # The default run has this many steps times the square root of the batches in an epoch.
    step_budget: int
    unsupported: tuple[Unsupported, ...] = ()
    components: Components
    recipe: dict[str, dict[str, Any]]
    export: ExportSpec
    footprint: Footprint
    # For each component, how its names begin in an all-in-one checkpoint.
    single_file: dict[str, str] = {}
    models: tuple[CatalogModel, ...]
    # Size, then component, then the config values that differ from the published ones.
    standin: dict[str, dict[str, dict[str, Any]]]


@functools.cache
def family_specs() -> dict[str, FamilySpec]:
    return {
        path.stem: FamilySpec(name=path.stem, **tomllib.loads(path.read_text(encoding="utf-8")))
        for path in sorted((RESOURCES / "families").glob("*.toml"))
    }


def family_spec(name: str) -> FamilySpec:
    if name not in family_specs():
        raise Refused(f"There is no family {name!r}.", f"Use one of {', '.join(family_specs())}.")
    return family_specs()[name]


def catalog_models() -> dict[str, CatalogModel]:
    return {model.name: model for spec in family_specs().values() for model in spec.models}
