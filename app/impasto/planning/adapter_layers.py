"""Refuses a choice of layers that the model cannot meet, and counts what further layers cost."""

from impasto.adapters.layer_names import adapted_layers, expand_patterns
from impasto.adapters.shapes import ADAPTER_METHODS, size_relative_to_lora
from impasto.adapters.targets import chosen_layers, extra_kinds, extra_weights, is_convolution
from impasto.models.folder import ModelFolder
from impasto.models.specs import FamilySpec
from impasto.planning.applicability import either
from impasto.settings.overrides import BadSetting
from impasto.settings.resolved import RecipeSettings
from impasto.settings.schema import Settings


def check_layers(settings: Settings, model: ModelFolder) -> None:
    """Refuse a filter that leaves no layer, before any download. The engine checks again."""
    spec, adapter = model.spec, settings.adapter
    if settings.train.kind not in ADAPTER_METHODS:
        return
    offered = tuple(extra_weights(spec))
    if lacking := [kind for kind in adapter.extra_layers if kind not in offered]:
        cause = f"adapter.extra_layers cannot add {lacking[0]} layers to {spec.title}."
        raise BadSetting("adapter.extra_layers", cause, f"Use {either(offered)}.")
    config = model.config(spec.components.denoiser)
    if not (usual := adapted_layers(spec, config)):
        return
    kinds = extra_kinds(spec, adapter)
    further = {kind: expand_patterns(spec.foreign.kinds[kind], spec, config) for kind in kinds}
    chosen = set(chosen_layers(sorted(set(usual).union(*further.values())), adapter))
    needs = [("adapter.extra_layers", kind, further[kind]) for kind in adapter.extra_layers]
    if adapter.conv_rank:
        needs.append(("adapter.conv_rank", "convolution", [*filter(is_convolution, chosen)]))
    for key, kind, layers in needs:
        if chosen.isdisjoint(layers):
            cause = f"{key} does nothing, since the choice of layers leaves out every {kind} layer."
            raise BadSetting(key, cause, "Remove it, or widen that choice.")


def adapter_size(settings: RecipeSettings, spec: FamilySpec) -> float:
    """Bound the weights that grow with `adapter.rank`, as a multiple of a usual LoRA's."""
    adapter, size = settings.adapter, spec.footprint
    if settings.train.method == "embedding":
        return 0
    own_rank = {"convolution"} if adapter.conv_rank else set()
    further = sum(extra_weights(spec)[k] for k in {*extra_kinds(spec, adapter)} - own_rank)
    share = 1 + further / size.adapter_weights_per_rank
    return share * size_relative_to_lora(settings, adapter.rank)


def convolution_weights(settings: RecipeSettings, spec: FamilySpec) -> float:
    """Bound the weights that `adapter.conv_rank` adds, in millions."""
    if not (rank := settings.adapter.conv_rank):
        return 0
    size = spec.footprint
    # Where convolutions are among the usual layers, they are nearly all of them.
    per_rank = extra_weights(spec).get("convolution", size.adapter_weights_per_rank)
    # Its 1x1 convolutions, a tenth of the kind, have the usual rank.
    return per_rank * (rank + settings.adapter.rank / 10) * size_relative_to_lora(settings, rank)
