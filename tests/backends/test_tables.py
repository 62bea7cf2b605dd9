import pytest

from impasto_backends.host import Host
from impasto_backends.registry import get_backend, recommend
from impasto_backends.tables import load_tables, save_preferences
from impasto_system.errors import Refused
from tests.support.machines import FakeHost


def test_the_users_file_moves_a_card_and_a_wheel(home):
    (home / "hardware.toml").write_text(
        '[wheels.rocm]\nindex = "https://mirror.invalid/"\n[amd.gfx1201]\nids = ["744C"]',
        encoding="utf-8-sig",
    )
    host = FakeHost("windows").with_adapter("RX", 0x744C, 24)
    plan = get_backend("rocm").install_plan(host, recommend(host)[0].card)
    assert plan.requirement == "torch[device-gfx1201]==2.14.0+rocm10.1.0"
    assert plan.index == "https://mirror.invalid/"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[wheels", "hardware.toml"),
        ("format = 2", "format 2"),
        ("[preference]", "preference is not one of"),
        ("[preferences]\nmiopen = 'no'", "preferences.miopen"),
        ("[preferences]\narch = 'RX 7900'", "RX 7900"),
        ("amd = 3", "amd cannot be 3"),
        ("[amd.gfx1100]\nids = '744c'", "amd.gfx1100.ids"),
        ("[amd.gfx1100]\nids = ['card']", "amd.gfx1100.ids"),
        ("[amd.gfx1100]\nwheels = ['nightly']", "nightly"),
        ("[amd.gfx1100]\nruns_as = 'other'", "runs_as"),
        ("[amd.navi]\nids = ['744c']", "navi"),
        ("[wheels.nightly]\nindex = 'x'", "wheels.nightly needs"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(home, text, named):
    (home / "hardware.toml").write_text(text)
    with pytest.raises(Refused, match=named):
        load_tables(Host())


def test_saving_preferences_keeps_the_rest_of_the_file(home):
    (home / "hardware.toml").write_text("# Mine\n[preferences]\nmiopen = false\n")
    save_preferences(Host({"arch": "gfx90a"}))
    saved = load_tables(Host()).preferences
    assert (saved.arch, saved.miopen) == ("gfx90a", False)
    assert "# Mine" in (home / "hardware.toml").read_text()
