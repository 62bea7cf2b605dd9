"""The bundled configs and key maps give exactly the names and shapes of published files."""

import hashlib
import tomllib
from pathlib import Path

import pytest

from impasto.engine.loading.loader import meta_model
from impasto.models.key_map import KeyMap
from impasto.models.layouts import layouts
from impasto.models.single_file.reading import blueprint_folder
from impasto.models.single_file.writing import as_published
from impasto.models.specs import family_spec
from impasto.models.tensors import LazyTensor

pytestmark = pytest.mark.heavy

PUBLISHED = tomllib.loads(Path(__file__).with_name("published_digests.toml").read_text())
# SDXL's checkpoint also holds these, which are no weights.
LEFTOVERS = {
    "conditioner.embedders.0.transformer.text_model.embeddings.position_ids": (1, 77),
    "conditioner.embedders.1.model.logit_scale": (),
}


def shapes_of(model, component, layout):
    module = meta_model(model, component)
    # A file holds tied weights once.
    tied = dict(module.named_parameters(remove_duplicate=False)).keys()
    tied -= dict(module.named_parameters()).keys()
    shapes = {name: tuple(t.shape) for name, t in module.state_dict().items() if name not in tied}
    if layout is None:
        return shapes
    keys = KeyMap(layouts()[layout], model.config(component))
    tensors = {
        keys.usual(name): LazyTensor("float32", shape, None) for name, shape in shapes.items()
    }
    prefix = model.spec.single_file.get(component, keys.layout.prefix)
    return {prefix + name: tensor.shape for name, tensor in as_published(keys, tensors).items()}


@pytest.mark.parametrize("name", PUBLISHED)
def test_names_and_shapes_have_the_published_digest(name):
    file = PUBLISHED[name]
    model, layout = blueprint_folder(family_spec(file["family"])), file.get("layout")
    shapes = shapes_of(model, file["component"], layout)
    bundled = layouts()[layout].bundled if layout and not file.get("alone") else {}
    for component, its_layout in bundled.items():
        shapes |= shapes_of(model, component, its_layout)
    constants = layouts()[layout].constants if layout else {}
    shapes |= {key: (len(values),) for key, values in constants.items()} | file.get("spare", {})
    if layout == "sdxl":
        shapes |= LEFTOVERS
    entries = [*shapes, *(f"{key}:{'_'.join(map(str, shape))}" for key, shape in shapes.items())]
    digest = hashlib.md5(",".join(sorted(entries)).encode()).hexdigest()
    assert (len(shapes), digest) == (file["tensors"], file["md5"])
