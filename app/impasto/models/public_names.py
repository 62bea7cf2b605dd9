"""Names a base model in what gets shared.

A file's name and a hub repository's may both be private, so only the catalog's names are used.
"""

from pathlib import Path

from impasto.models.names import model_name, words
from impasto.models.specs import CatalogModel, FamilySpec


def hub_id_of(source: str, spec: FamilySpec) -> str | None:
    """Return the hub id of the catalog's model that a hub id, a file or a folder is named as."""
    path = Path(source)
    # A file in the hub's cache goes by its repository.
    snapshot = next((each for each in path.parents if each.parent.name == "snapshots"), path)
    for name in (_letters(model_name(each)) for each in (path, snapshot)):
        for model in spec.models:
            if name in (_letters(model.name), _letters(model.hub_id.rpartition("/")[2])):
                return model.hub_id
    return None


def catalog_ancestor(hub_id: str | None, spec: FamilySpec) -> CatalogModel:
    """Return the catalog's model with this id, or else the one that its family descends from."""
    return next((model for model in spec.models if model.hub_id == hub_id), spec.base_model)


def _letters(name: str) -> str:
    return words(name).replace(" ", "")
