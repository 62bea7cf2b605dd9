import pytest

from impasto.models.lookup import normalise_source
from impasto.models.single_file.reading import blueprint_folder
from impasto.models.specs import family_spec
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed
from impasto_system.home import cache_folder


def test_a_mistyped_file_is_not_looked_for_on_the_hub():
    assert normalise_source("someone/model-v1.5") == "someone/model-v1.5"
    with pytest.raises(Refused, match=r"models/cat\.safetensors was not found"):
        normalise_source("models/cat.safetensors")


def test_a_blueprint_whose_files_were_cleaned_away_is_written_again():
    folder = blueprint_folder(family_spec("ddpm")).path
    for file in folder.rglob("*.json"):
        file.unlink()
    assert blueprint_folder(family_spec("ddpm")).config("unet")


def test_a_cache_that_cannot_be_written_is_named():
    cache_folder().parent.mkdir(parents=True, exist_ok=True)
    cache_folder().touch()
    with pytest.raises(WriteFailed, match="blueprints"):
        blueprint_folder(family_spec("ddpm"))
