"""A tiny model as ComfyUI's files.

Only the denoiser goes through our writer, which test_layouts.py holds against diffusers' readers.
"""

import json
import math
import shutil

import ml_dtypes  # noqa: F401 (it teaches numpy bf16 and fp8)
import numpy as np
from safetensors.numpy import load_file, save_file

from impasto.models.folder import ModelFolder
from impasto.models.hub import download, storage
from impasto.models.layouts import layouts
from impasto.models.single_file.writing import lazy_tensors, write_model_file
from impasto.models.tensors import DTYPE_NAMES
from tests.support.published_names import published

VAE_NAMES = {
    "sd35": "sd3_vae",
    "flux1": "ae",
    "chroma": "ae",
    "z-image": "ae",
    "flux2-klein": "flux2-vae",
    "flux3-klein": "flux2-vae",
    "wan": "wan_vae",
    "ideogram4": "flux2-vae",
    "ltx2": "LTX23_video_vae_bf16",
}
CLIP_NAMES = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}
ENCODER_NAMES = {"Gemma4UnifiedForConditionalGeneration": "gemma4-12b-with-proj-ltx-2.5"}


def go_offline(monkeypatch, cache):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    # For the commands that a test starts, which would otherwise see the real cache.
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))


def write_hollow(path, shapes, dtypes=None):
    """A true header, and a hole in place of the weights."""
    header, end = {}, 0
    for name, shape in shapes.items():
        dtype = (dtypes or {}).get(name, "F16")
        start, end = end, end + np.dtype(DTYPE_NAMES[dtype]).itemsize * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return path


def write_part(model, component, path):
    weights = load_file(model.folder_of(component) / model.weights(component).files[0])
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(published(model.class_of(component)[1], model.config(component), weights), path)
    return path


def write_comfyui(folder, root, vocabulary=True):
    """Returns the model's file. Wan's or LTX's vocabulary goes into the hub's cache."""
    model, models = ModelFolder.open(folder), root / "models"
    spec, bundled = model.spec, layouts()[model.spec.name].bundled
    stem, denoisers = spec.full_name.replace("/", "_"), spec.components.experts
    paths = []
    for title, name in (denoisers or {"whole": spec.components.denoiser}).items():
        paths.append(models / "diffusion_models" / f"{stem}_{title}.safetensors")
        components = {each: lazy_tensors(model.tensors(each)) for each in (name, *bundled)}
        write_model_file(paths[-1], model, components)
    for name in filter(model.has_weights, ("vae", *spec.components.text, *spec.components.vision)):
        kind = model.class_of(name)[1]
        kind = ENCODER_NAMES.get(kind, kind)
        file = {
            "vae": f"vae/{VAE_NAMES.get(spec.name, 'qwen_image_vae')}",
            "image_encoder": "clip_vision/clip_vision_h",
        }.get(name, f"text_encoders/{CLIP_NAMES[name] if 'CLIPText' in kind else kind}")
        if name not in bundled:
            write_part(model, name, models / f"{file}.safetensors")
    if vocabulary and spec.name in ("wan", "ltx2"):
        repository = f"models--{download.source_of_parts(spec).replace('/', '--')}"
        snapshot = storage.models_folder() / repository / "snapshots" / "0"
        shutil.copytree(folder / "tokenizer", snapshot / "tokenizer")
    return paths[0]
