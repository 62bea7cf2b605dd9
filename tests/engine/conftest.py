import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.engine.device import block_swap
from impasto.engine.device.fusion import use_fusion
from impasto.engine.device.policy import apply_policy
from impasto.engine.encoding import cache
from impasto.engine.training import batches
from impasto.runs.noise_mix import BANDS
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from tests.support.rig import Rig
from tests.support.stock import families_and_variants


@pytest.fixture(
    params=[
        pytest.param(name, marks=[] if name == "sd15" else pytest.mark.heavy)
        for name in families_and_variants()
    ]
)
def family(request):
    return request.param


@pytest.fixture
def pictures(tmp_path):
    """Three buckets, none of which fills a whole number of batches of two."""
    paint_sunsets(tmp_path / "pictures", 9, ((128, 128), (192, 96), (96, 192)))
    return tmp_path / "pictures"


@pytest.fixture
def held(monkeypatch):
    """The sizes of what is put in RAM."""
    sizes, allocate = [], block_swap.host_memory
    monkeypatch.setattr(
        block_swap, "host_memory", lambda size, pinned: sizes.append(size) or allocate(size, pinned)
    )
    return sizes


@pytest.fixture
def rig(tiny_model, pictures, tmp_path):
    def build(family, *assignments, name="run", model=None, **options):
        return Rig(tmp_path / name, model or tiny_model(family), pictures, assignments, **options)

    return build


@pytest.fixture
def short_validation(monkeypatch):
    """One draw in each band of noise, not four, which take longer than a short run's steps."""
    monkeypatch.setattr(batches, "validation_draws", lambda *_: len(BANDS))


@pytest.fixture
def shared_encodings(tmp_path_factory, monkeypatch):
    """One cache for the tests that only need a batch, and change nothing in how it is encoded."""
    folder = tmp_path_factory.getbasetemp() / "shared-encodings"
    monkeypatch.setattr(cache, "cache_folder", lambda: folder)


@pytest.fixture(autouse=True)
def engines_attention(request):
    """Left to itself torch takes cuDNN unguarded, and keeps its backward plan for later tests."""
    if request.node.get_closest_marker("gpu"):
        apply_policy(get_backend("cuda").policy(Host(), None), "flash")


@pytest.fixture(autouse=True)
def fusion_is_left_off():
    yield
    use_fusion(False)
