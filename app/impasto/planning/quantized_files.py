"""Says what a run does with the weights of a quantized file."""

from impasto.models.folder import ModelFolder
from impasto.models.quantized.packed import PackedTensor
from impasto.planning.plan import Plan
from impasto.settings.schema import Settings


def quantization_notices(model: ModelFolder, settings: Settings, plan: Plan) -> list[str]:
    return [
        f"{part.place.name} is in {part.quantization}. {_treatment(model, name, settings, plan)}"
        for name, part in model.parts.items()
        if part.quantization
    ]


def _treatment(model: ModelFolder, component: str, settings: Settings, plan: Plan) -> str:
    is_denoiser = component in model.spec.components.denoisers
    if not is_denoiser:
        return "Its weights are decoded as they are used."
    if settings.train.method == "full":
        return f"The fine-tune starts from those rounded weights, widened to {plan.precision}."
    if plan.weights != "full":
        is_asked_for = settings.memory.weights or settings.memory.products
        why = "as the memory settings ask" if is_asked_for else "since it does not fit as it is"
        return f"Its blocks are quantized a second time, to {plan.weights}, {why}."
    count = sum(isinstance(each, PackedTensor) for each in model.tensors(component).values())
    if widened := count - len(model.packed_tensors(component)):
        why = "their type has no decoder for the GPU"
        why += ", or differs in the other expert" if model.spec.components.experts else ""
        return f"{widened} of its {count} quantized layers are widened to {plan.precision}: {why}."
    return "Its weights stay as they are, and each layer is decoded as it runs."
