"""Loads a model's components, each tensor straight to its final place and type."""

import gc
import importlib
import json
import math
import pickle
import zlib
from collections.abc import Container
from typing import Any

import torch
from accelerate import init_empty_weights
from tokenizers.models import Unigram
from torch import nn

from impasto.engine.loading.layerwise import leave_blocks_on_disk
from impasto.engine.loading.placement import Placement, WeightSource, fill, type_of
from impasto.engine.loading.quantised import can_store_fp8
from impasto.engine.loading.single_file import component_weights
from impasto.engine.tensors import Tensors, read_tensor
from impasto.models.folder import ModelFolder
from impasto.models.tensors import StoredTensor, read_header, stored_tensor
from impasto_system.errors import Refused
from impasto_system.gc_pause import collector_paused

_Types = dict[str, torch.dtype]


def load(
    model: ModelFolder,
    component: str,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement | None = None,
) -> Any:
    """A frozen module, or a tokenizer."""
    if component in model.missing:
        raise model.lack()
    if not model.has_weights(component):
        with collector_paused():
            loaded = _class(model, component).from_pretrained(model.folder_of(component))
            if type(loaded).__name__.startswith("T5Tokenizer"):
                _restore_byte_fallback(loaded)
            return loaded
    module, stored = _ready_to_fill(model, component)
    if placement is None and model.holds(component) and not _has_all(stored, module):
        module = _load_with_its_library(model, component, device, dtype)
        if device.type == "cpu":
            # They lie at any address in the file's bytes, and some CPUs round by address.
            for tensor in (*module.parameters(), *module.buffers()):
                tensor.data = tensor.data.clone()
    else:
        source = weight_source(model, component, module, device, dtype)
        if placement and placement.on_disk:
            leave_blocks_on_disk(module, source, device, dtype)
        fill(module, source, device, dtype, placement, stored)
    return module.eval().requires_grad_(False)


def weight_source(
    model: ModelFolder, component: str, empty: nn.Module, device: torch.device, dtype: torch.dtype
) -> WeightSource:
    """`empty` is the component's skeleton or outline."""
    types = {name: type_of(empty, name, dtype) for name in empty.state_dict()}
    if model.checkpoint or component in model.parts:
        stored = component_weights(model, component, empty)
        return lambda name, _: stored.read(name, device, types[name])
    if model.has_random_weights:
        return _random_weights(component, device, types)
    pieces = _pieces_by_own_name(model, component, empty)
    if _has_all(pieces, empty):
        return _stored_weights(pieces, device, types)
    # Old names and pickled files need the library. Only small models still have them.
    whole = _load_with_its_library(model, component, torch.device("cpu"), dtype).state_dict()
    return _copies_of(whole, device, types)


def weight_tensors(model: ModelFolder, component: str, empty: nn.Module) -> dict[str, StoredTensor]:
    """Where each weight lies, by its name in `empty`. Those that do not fit are left out."""
    if component in model.parts:
        return component_weights(model, component, empty).pieces()
    pieces = _pieces_by_own_name(model, component, empty) if model.holds(component) else {}
    return {
        name: pieces[name]
        for name, wanted in empty.state_dict().items()
        if name in pieces and pieces[name].shape == wanted.shape
    }


def fp8_scales(
    model: ModelFolder, component: str, empty: nn.Module, device: torch.device
) -> dict[str, float]:
    """For a `Placement` of frozen weights. `empty` is the component's outline."""
    if component not in model.parts or not can_store_fp8(device):
        return {}
    return component_weights(model, component, empty).fp8_scales()


def meta_model(model: ModelFolder, component: str) -> nn.Module:
    """Only for its names and shapes. Working out SD3.5's buffers takes seconds and gigabytes."""
    with torch.device("meta"):
        return empty_model(model, component)


def empty_model(model: ModelFolder, component: str) -> nn.Module:
    """The component, ready to be filled: it has its buffers, and no memory behind its weights."""
    cls, config = _class(model, component), model.config(component)
    is_diffusers = model.class_of(component)[0] == "diffusers"
    with init_empty_weights():
        module = cls.from_config(config) if is_diffusers else cls(cls.config_class(**config))
    if not is_diffusers:
        module.tie_weights()
    assert isinstance(module, nn.Module)
    return module


def release_memory(device: torch.device) -> None:
    """Hand the card to the next stage."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def _restore_byte_fallback(tokenizer: Any) -> None:
    """Makes UMT5's tokenizer spell rare characters as bytes, as SentencePiece does.

    transformers assumes T5's vocabulary, and so gives them id 2, which in UMT5's is `<s>`.
    """
    backend = tokenizer.backend_tokenizer
    if backend.token_to_id("<0x00>") is not None:
        pieces = [tuple(piece) for piece in json.loads(backend.to_str())["model"]["vocab"]]
        backend.model = Unigram(pieces, tokenizer.unk_token_id, byte_fallback=True)


def _ready_to_fill(model: ModelFolder, component: str) -> tuple[nn.Module, Container[str]]:
    """With the names that its files hold. A position table among them is not worked out."""
    is_part = component in model.parts
    in_folder = _pieces_in_folder(model, component) if model.holds(component) else {}
    table = model.spec.position_table if component == model.spec.components.denoiser else None
    build = meta_model if table and (is_part or table in in_folder) else empty_model
    module = build(model, component)
    if is_part:
        return module, module.state_dict().keys()
    return module, _pieces_by_own_name(model, component, module) if in_folder else ()


def _has_all(names: Container[str], module: nn.Module) -> bool:
    return all(name in names for name, _ in module.named_parameters())


def _class(model: ModelFolder, component: str) -> Any:
    library, name = model.class_of(component)
    try:
        return getattr(importlib.import_module(library), name)
    except AttributeError:
        raise Refused(
            f"The model's {component} is a {name}, which {library} does not have.",
            "Use a model in diffusers' standard layout, or update Impasto.",
        ) from None


def _load_with_its_library(
    model: ModelFolder, component: str, device: torch.device, dtype: torch.dtype
) -> nn.Module:
    weights, folder = model.weights(component), model.folder_of(component)
    dtype_argument = "torch_dtype" if model.class_of(component)[0] == "diffusers" else "dtype"
    incomplete = Refused(
        f"The weights in {folder} lack some of the layers that its config names.",
        "Download or copy the model again, whole.",
    )
    try:
        module, report = _class(model, component).from_pretrained(
            str(folder),
            variant=weights.variant,
            use_safetensors=weights.is_safetensors,
            device_map={"": device},
            output_loading_info=True,
            disable_mmap=True,
            **{dtype_argument: dtype},
        )
    except NotImplementedError as error:
        if "meta tensor" not in str(error):
            raise
        raise incomplete from error
    except (pickle.UnpicklingError, OSError) as error:
        if weights.is_safetensors:
            raise
        # Both libraries unpickle with `weights_only`, which stops at anything that could run.
        raise Refused(
            f"The pickled file in {folder} is damaged, or holds more than weights. It was not run.",
            "Download the model as .safetensors.",
        ) from error
    # transformers only warns, and leaves such layers random.
    if report["missing_keys"]:
        raise incomplete
    assert isinstance(module, nn.Module)
    return module


def _pieces_in_folder(model: ModelFolder, component: str) -> dict[str, StoredTensor]:
    """Each weight, by its name in its file."""
    weights, folder = model.weights(component), model.folder_of(component)
    headers = [read_header(folder / name) for name in weights.files if weights.is_safetensors]
    return {name: stored_tensor(header, name) for header in headers for name in header.tensors}


def _pieces_by_own_name(
    model: ModelFolder, component: str, empty: nn.Module
) -> dict[str, StoredTensor]:
    pieces = _pieces_in_folder(model, component)
    prefix = getattr(empty, "base_model_prefix", "")
    for name in empty.state_dict().keys() - pieces.keys():
        # A text encoder may have been saved with a head, or nested more or less deeply than now.
        nested = f"{prefix}.{name}", f"text_model.{name}"
        others = *nested, name.replace("language_model.", ""), name.partition(".")[2]
        if found := next((other for other in others if other in pieces), None):
            pieces[name] = pieces[found]
    return pieces


def _stored_weights(
    pieces: dict[str, StoredTensor], device: torch.device, types: _Types
) -> WeightSource:
    def read(name: str, shape: torch.Size) -> torch.Tensor:
        if pieces[name].shape != shape:
            raise Refused(
                f"{name} in {pieces[name].path} does not have the size that the config names.",
                "Download or copy the model again, whole.",
            )
        # Even on the CPU it is copied to torch's own alignment: some CPUs round by address.
        return read_tensor(pieces[name]).to(device, types[name], copy=True)

    return read


def _copies_of(weights: Tensors, device: torch.device, types: _Types) -> WeightSource:
    return lambda name, _: weights[name].to(device, types[name], copy=True).contiguous()


def _random_weights(component: str, device: torch.device, types: _Types) -> WeightSource:
    """Scaled so that activations keep their size, however deep the model is."""
    generator = torch.Generator(device)

    def draw(name: str, shape: torch.Size) -> torch.Tensor:
        generator.manual_seed(zlib.crc32(f"{component}.{name}".encode()))
        value = torch.empty(shape, device=device, dtype=types[name])
        if len(shape) > 1:
            return value.normal_(std=1 / math.sqrt(3 * math.prod(shape[1:])), generator=generator)
        return value.normal_(0 if name.endswith("bias") else 1, 0.02, generator=generator)

    return draw
