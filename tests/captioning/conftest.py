import pytest

from tests.support.random_captioners import save_pictures, save_tagger


@pytest.fixture(scope="session")
def tagger(tmp_path_factory):
    return save_tagger(tmp_path_factory.mktemp("tagger"))


@pytest.fixture
def pictures(tmp_path):
    """The stand-in tags them "red theme", "red theme" and "blue theme"."""
    return save_pictures(tmp_path / "data", a=(250, 0, 0), b=(200, 0, 0), c=(0, 0, 200))
