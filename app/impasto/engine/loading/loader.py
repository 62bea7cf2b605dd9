"""Loads a model's components, each tensor straight to its final place and dtype."""

import gc
import importlib
import json
import pickle
import re
from dataclasses import replace
from typing import Any

import torch
from accelerate import init_empty_weights
from tokenizers.models import Unigram
from torch import nn

from impasto.engine.loading.layerwise import leave_blocks_on_disk
from impasto.engine.loading.placement import Placement, fill, fill_buffers, refill
from impasto.engine.loading.quantized import can_store_fp8
from impasto.engine.loading.stored_layers import can_stay_as_stored
from impasto.engine.loading.weights import (
    WeightSource,
    dtype_of,
    file_source,
    match_weights,
    random_source,
)
from impasto.models.folder import ModelFolder
from impasto.models.quantized.packed import PackedTensor
from impasto.models.specs import TimeTable
from impasto.models.tensors import StoredTensor
from impasto_system.errors import Refused
from impasto_system.gc_pause import collector_paused


def load(
    model: ModelFolder,
    component: str,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement | None = None,
) -> Any:
    """Load a tokenizer, or a module with no gradients whose weights are in `dtype`."""
    if component in model.missing:
        raise model.lack()
    if not model.has_weights(component):
        return _load_tokenizer(model, component)
    is_whole = not (placement and placement.on_disk)
    return _Loader(model, component, device, dtype, is_whole).load(placement)


def load_frozen(
    model: ModelFolder,
    component: str,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement | None = None,
) -> Any:
    """Load a frozen component. Weights in RAM keep their file's dtype, if that is smaller.

    A quantized file's weights stay packed in VRAM too. The spec's `idle_layers` are left out.
    """
    if component in model.missing or not model.has_weights(component):
        return load(model, component, device, dtype)
    loader = _Loader(model, component, device, dtype, is_whole=False)
    may_stay = placement or device.type == "cpu" or model.quantization(component)
    if not (model.has_tensors(component) and may_stay):
        return loader.load(placement)
    informed = loader.with_stored_dtypes(placement or Placement())
    return loader.load(informed if informed.as_stored else placement)


def reload(
    layers: dict[str, nn.Module],
    model: ModelFolder,
    component: str,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement,
) -> None:
    """Give the layers from `load_frozen` another expert's weights, in place: graphs stay valid."""
    loader = _Loader(model, component, device, dtype)
    refill(layers, loader.source(), loader.with_stored_dtypes(placement))


def weight_source(
    model: ModelFolder, component: str, device: torch.device, dtype: torch.dtype
) -> WeightSource:
    """Return a reader of a component's weights, as they are in its files."""
    return _Loader(model, component, device, dtype).source()


def meta_model(model: ModelFolder, component: str) -> nn.Module:
    """Build a component for its names and shapes alone. SD3.5's buffers would take gigabytes."""
    with torch.device("meta"):
        return empty_model(model, component)


def empty_model(model: ModelFolder, component: str) -> nn.Module:
    """Build a component ready to be filled: with its buffers, and no memory behind its weights."""
    cls, config = _class(model, component), model.config(component)
    is_diffusers = model.class_of(component)[0] == "diffusers"
    with init_empty_weights():
        module = cls.from_config(config) if is_diffusers else cls(cls.config_class(**config))
    if not is_diffusers:
        module.tie_weights()
    assert isinstance(module, nn.Module)
    if (table := model.spec.time_table) and component in model.spec.components.denoisers:
        _put_time_table(module, table)
    return module


def drop_idle_layers(module: nn.Module, model: ModelFolder, component: str) -> nn.Module:
    """Remove from a component the layers and weights that its family never runs."""
    if pattern := model.spec.idle_layers.get(component):
        for layer in list(module.modules()):
            for name, _ in [*layer.named_children(), *layer.named_parameters(recurse=False)]:
                if re.fullmatch(pattern, name):
                    setattr(layer, name, None)
    return module


def _put_time_table(module: Any, table: TimeTable) -> None:
    delattr(module, table.replaces)
    module.register_parameter(table.name, nn.Parameter(torch.empty(table.shape, device="meta")))
    module._keep_in_fp32_modules = [*module._keep_in_fp32_modules, table.name, table.read_by]


def release_memory(device: torch.device) -> None:
    """Free the VRAM of whatever is no longer referred to."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


class _Loader:
    """A component's empty module, and the places of its weights in their files."""

    def __init__(
        self,
        model: ModelFolder,
        component: str,
        device: torch.device,
        dtype: torch.dtype,
        is_whole: bool = True,
    ) -> None:
        self.model, self.component, self.device, self.dtype = model, component, device, dtype
        in_files = model.tensors(component) if model.has_tensors(component) else {}
        # Skip computing a position table that the files already hold.
        build = meta_model if model.spec.position_table in in_files else empty_model
        self.empty = build(model, component)
        if not is_whole:
            drop_idle_layers(self.empty, model, component)
        self.stored = match_weights(model, component, self.empty, in_files)
        self.parameters = {name for name, _ in self.empty.named_parameters()}
        # Pickles and old names, which only small models have, need diffusers or transformers.
        self.needs_library = model.holds(component) and not self.parameters <= self.stored.keys()

    def load(self, placement: Placement | None) -> nn.Module:
        module, device, dtype = self.empty, self.device, self.dtype
        if placement is None and self.needs_library:
            module = _load_with_its_library(self.model, self.component, device, dtype)
            if device.type == "cpu":
                # Realign the tensors, since some CPUs round differently depending on alignment.
                for tensor in (*module.parameters(), *module.buffers()):
                    tensor.data = tensor.data.clone()
        else:
            source, placement = self.source(), placement or Placement()
            if placement.on_disk:
                leave_blocks_on_disk(module, source, device, dtype)
            # Buffers come first, so that a large one is not copied on top of all the weights.
            fill_buffers(module, source, device, dtype, self.stored, placement.as_stored)
            fill(module, source, device, dtype, placement)
        return module.eval().requires_grad_(False)

    def source(self) -> WeightSource:
        model, component, device = self.model, self.component, self.device
        dtypes = {name: dtype_of(self.empty, name, self.dtype) for name in self.empty.state_dict()}
        if self.needs_library:
            cpu = torch.device("cpu")
            whole = _load_with_its_library(model, component, cpu, self.dtype).state_dict()
            return lambda name, _: whole[name].to(device, dtypes[name], copy=True).contiguous()
        if part := model.parts.get(component):
            return file_source(self.stored, part.layout, device, dtypes)
        if model.has_random_weights:
            return random_source(component, device, dtypes)
        return file_source(self.stored, None, device, dtypes)

    def with_stored_dtypes(self, placement: Placement) -> Placement:
        """Tell a placement which weights may stay in their file's dtype."""
        model, component = self.model, self.component
        as_stored = {
            name: tensor
            for name, tensor in self.stored.items()
            if name in self.parameters or name == model.spec.position_table
            if can_stay_as_stored(tensor, dtype_of(self.empty, name, self.dtype))
        }
        # Experts take turns in the same layers, so all must store a weight alike.
        experts = set(model.spec.components.denoisers)
        for other in experts - {component} if as_stored and component in experts else ():
            theirs = _Loader(model, other, self.device, self.dtype).stored
            as_stored = {n: t for n, t in as_stored.items() if _are_alike(t, theirs.get(n))}
        as_stored |= self._packed()
        has_fp8_layers = component in model.parts and can_store_fp8(self.device)
        fp8_scales = {
            name.removesuffix(".weight"): tensor.scale_factor()
            for name, tensor in as_stored.items()
            if has_fp8_layers and tensor.is_fp8
        }
        return replace(placement, as_stored=as_stored, fp8_scales=fp8_scales)

    def _packed(self) -> dict[str, StoredTensor]:
        # The model knows them by their names in the files, so they are matched by their places.
        places = {each.place for each in self.model.packed_tensors(self.component).values()}
        return {
            name: tensor
            for name, tensor in self.stored.items()
            if name in self.parameters
            if isinstance(tensor, PackedTensor) and tensor.place in places
        }


def _are_alike(tensor: StoredTensor, other: StoredTensor | None) -> bool:
    if other is None:
        return False
    return other.is_fp8 if tensor.is_fp8 else other.dtype == tensor.dtype and not other.scale


def _load_tokenizer(model: ModelFolder, component: str) -> Any:
    with collector_paused():
        tokenizer = _class(model, component).from_pretrained(model.folder_of(component))
        if type(tokenizer).__name__.startswith("T5Tokenizer"):
            _restore_byte_fallback(tokenizer)
    return tokenizer


def _restore_byte_fallback(tokenizer: Any) -> None:
    """Make UMT5's tokenizer spell rare characters as bytes, as SentencePiece does.

    transformers assumes T5's vocabulary, and so gives them id 2, which in UMT5's is `<s>`.
    """
    backend = tokenizer.backend_tokenizer
    if backend.token_to_id("<0x00>") is not None:
        pieces = [tuple(piece) for piece in json.loads(backend.to_str())["model"]["vocab"]]
        backend.model = Unigram(pieces, tokenizer.unk_token_id, byte_fallback=True)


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
