"""Names the tensors in a denoiser's files that its family has no layer for."""

from impasto.engine.loading.loader import meta_model
from impasto.models.folder import ModelFolder
from impasto.models.key_map import KeyMap
from impasto.models.quantized.files import locate_network
from impasto.models.single_file.recognition import contents_of

_MOST_NAMED = 5
# Other programs keep these beside the weights of any family.
_SPARE = ("v_pred", "ztsnr", "model_sampling.", "vae.", "text_encoders.")


def unused_weight_notices(model: ModelFolder) -> list[str]:
    """Return a notice for each denoiser with unused tensors, which may be an unknown relative."""
    notices = []
    for component in model.spec.components.denoisers:
        if names := _unused_names(model, component):
            part = model.parts.get(component)
            layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
            more = len(layers) - _MOST_NAMED
            notices.append(
                f"{part.place if part else model.folder_of(component)} has weights that "
                f"{model.spec.title} has no layer for, and that are not used: "
                f"{', '.join(layers[:_MOST_NAMED])}{f' and {more} more' if more > 0 else ''}. "
                "It may be a related model, which is then trained without what sets it apart."
            )
    return notices


def _unused_names(model: ModelFolder, component: str) -> list[str]:
    if not (part := model.parts.get(component)):
        stored = model.tensors(component) if model.has_tensors(component) else {}
        known = meta_model(model, component).state_dict() if stored else {}
        # If the library renames old layers as it loads, the names cannot be compared.
        return (
            [name for name in stored if name not in known] if known.keys() <= stored.keys() else []
        )
    keys = KeyMap(part.layout, model.config(component))
    wanted = {keys.usual(name) for name in meta_model(model, component).state_dict()}
    inner = (each.prefix for each in contents_of(part.place).networks if each != part)
    others = (prefix.removeprefix(part.prefix) for prefix in inner if prefix != part.prefix)
    spare = (*_SPARE, *part.layout.spare, *filter(None, others))
    return [
        name
        for name, tensor in locate_network(part.files, part.prefix).items()
        if tensor.nbytes and not name.startswith(spare) and wanted.isdisjoint(keys.ours(name))
        if not name.endswith(("_extra_state", "comfy_attention.config"))
    ]
