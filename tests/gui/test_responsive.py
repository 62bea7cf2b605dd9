"""What keeps the window answering with any number of pictures. `benchmarks/window.py` times it."""

import pytest

from impasto.dataset.synthetic import paint_sunsets
from tests.support.window.driver import WINDOW_SCRIPTS

pytestmark = pytest.mark.heavy


@pytest.mark.slow
def test_it_answers_while_a_scan_stalls_and_draws_only_what_is_in_view(
    open_window, remember, home, tmp_path
):
    (first,) = paint_sunsets(tmp_path / "many", 1, ((64, 64),))
    for number in range(1, 2000):
        first.with_stem(f"sunset-{number:05}").hardlink_to(first)
    remember(first.parent)
    window = open_window(script=WINDOW_SCRIPTS / "observed_slow_drive.py")
    window.until((home / "stalled").exists)
    window.click("Runs")
    window.see("No runs yet")
    window.click("Data")
    window.see("(Reading|Checking) .*pictures.*")

    (home / "go-on").touch()
    window.see("2,000 pictures in .*", 300)
    window.click("No caption")
    window.press("End")
    window.until((home / "read-sunset-01999.png").exists)
    assert len(list(home.glob("read-*"))) < 200
