"""The real window, with real clicks and keys, where no engine is needed."""

import json
import os
import subprocess
import sys

import pytest

from impasto.gui.state.preferences import load_preferences, preferences_file
from impasto.models.hub.token import stored_token
from impasto.runs import history
from impasto.settings.config_file import read_config
from impasto.settings.overrides import build_settings
from tests.support.recorded_runs import record_run
from tests.support.train_page import choose_model, choose_other_model
from tests.support.window.driver import WINDOW_SCRIPTS, virtual_screen
from tests.support.window_steps import set_advanced

pytestmark = pytest.mark.heavy


def test_captions_filters_and_skipped_files(open_window, remember, pictures):
    (pictures / "broken.jpg").write_bytes(b"<html></html>")
    for number in (3, 4, 5):
        (pictures / f"sunset-0000{number}.txt").unlink()
    remember(pictures)
    window = open_window()
    window.click("Skipped +1")
    window.see("Skipped. It is a web page.*")

    window.click("No caption +3")
    window.see("sunset-00003.png")
    window.click("No caption")
    window.press("shift+Right", "Return")
    window.type("dusk")
    window.click("Copy to 1 selected with no caption")
    window.see("No caption +1")
    assert [(pictures / f"sunset-0000{n}.txt").read_text() for n in (3, 4)] == ["dusk\n"] * 2
    assert not (pictures / "sunset-00005.txt").exists()

    window.click("All +13")
    window.click("Name or caption")
    window.type("00007")
    window.see("sunset-00007.png")
    caption = pictures / "sunset-00007.txt"
    caption.write_text("written elsewhere")
    window.click_at(*next(each for each in window.shown() if each.kind == "Text")[1:3])
    window.type(" and mine")
    window.press("Return")
    window.click("Keep theirs")
    window.until(
        lambda: [each for each in window.shown("written elsewhere") if each.kind == "Text"]
    )
    assert caption.read_text() == "written elsewhere"

    caption.chmod(0o444)
    window.click_at(*next(each for each in window.shown() if each.kind == "Text")[1:3])
    window.type(", kept")
    window.press("ctrl+q")
    window.see("1 caption could not be saved")
    window.click("Cancel")
    window.see("Could not write .* read-only.")
    caption.chmod(0o644)
    window.close()
    assert caption.read_text() == "written elsewhere, kept\n"


def test_errors_stand_beside_their_fields(open_window, remember, pictures, model, home):
    remember(pictures)
    window = open_window()
    window.click("Train")
    window.click("Start training")
    problem = window.see("No model was chosen.*")
    assert window.see("Model").y < problem.y < window.see("What to learn").y
    choose_model(window, "flux.1 dev")
    window.see(".*accept its licence.*")
    choose_other_model(window, "By its name…", shown="FLUX.1 dev")
    window.see("Name a model")
    window.type(str(model))
    window.press("Return")

    set_advanced(window, "adapter.rank", "many")
    window.until(lambda: len(window.shown("Rank cannot be 'many'.*whole number.")) == 2)
    window.click("Reset")
    window.see("auto: 8", 60)
    set_advanced(window, "adapter.alpha", "")
    window.press("shift+Tab")
    window.see("auto: 8", 60)
    set_advanced(window, "validation.pictures", "50")
    window.click("Basics")
    window.click("Start training")
    window.see("validation.pictures")
    window.see("Held-out pictures .*50.*")
    assert not (home / "runs").exists()
    window.click("Reset")

    set_advanced(window, "train.learning_rate", "0,0001")
    window.choose("Presets", "Save these settings…")
    window.see("Name this preset")
    window.type("mine")
    window.press("Return")
    window.see("Your settings are saved.")
    preset = home / "presets" / "mine.toml"
    assert "learning_rate = 0.0001" in preset.read_text()
    assert build_settings(read_config(preset)).model.source == str(model)
    window.choose("Presets", "Start afresh")
    window.until(lambda: not window.shown("Reset"))
    window.choose("Presets", "mine")
    window.see("0.0001")


def test_token_theme_and_a_damaged_settings_file(open_window, remember, home):
    remember()
    preferences_file().write_text('{"format": 1, "the')
    window = open_window()
    window.see("Your settings file was damaged, so Impasto starts with its defaults.*")
    window.click("System")
    window.click("Light")
    window.until(lambda: load_preferences()[0].theme == "light")
    light = window.ask("facts")["background"]
    window.see(r"[\d.]+ of \d+ GiB")
    window.click("Paste your token")
    window.type("password")
    window.press("Return")
    window.see("That is not a Hugging Face token.*")
    window.press("ctrl+a")
    window.type("hf_made_up_for_a_test")
    window.click("Save")
    window.see("A token is stored.")
    window.click("Save a report")
    window.give_path(home / "report.json")
    window.see("Saved .*report.json.")
    window.click("Dark")
    window.until(lambda: window.ask("facts")["background"] != light)
    window.choose("Scale: as the desktop", "125 %")
    window.see("Scale: 125 %")
    window.close()
    assert stored_token() == "hf_made_up_for_a_test"
    holders = [p.name for p in home.rglob("*") if p.is_file() and b"hf_made" in p.read_bytes()]
    assert holders == ["huggingface-token.json"]
    preferences, problem = load_preferences()
    assert (preferences.theme, preferences.scale_percent, problem) == ("dark", 125, None)


def test_comparing_and_removing_runs(open_window, remember, pictures, model, tmp_path):
    remember()
    layer = {"model": {"source": str(model)}, "data": {"folders": [str(pictures)]}}
    earlier, later = (record_run(tmp_path / name, layer, 30) for name in ("earlier", "later"))
    window = open_window()
    window.click("Runs")
    window.choose("Compare", "Show earlier")
    window.see("\N{EM DASH} earlier")
    window.choose("More", "Remove from this list…")
    window.click("Remove")
    window.until(lambda: not window.shown("later"))
    assert history.known_runs() == [earlier]
    assert later.exists()


def test_a_failed_run_offers_its_actions_as_buttons(open_window, remember, overrides, tmp_path):
    remember()
    run = record_run(tmp_path / "run", overrides, 3, outcome=None)
    run.log.write_text("its first words\n" + "more\n" * 5)
    window = open_window()
    window.click("Runs")
    window.see(".*, press Resume.*")
    assert len(window.shown("Resume")) == 2
    assert not window.shown(".*`.*")
    window.click("Log")
    window.see("its first words.*")


@pytest.mark.slow
def test_a_vanished_folder_is_named_and_not_made_anew(open_window, remember, tmp_path):
    remember(tmp_path / "gone", {"model.source": "black-forest-labs/FLUX.1-dev"})
    window = open_window()
    window.see("The folder .*gone does not exist.*")
    window.click("Train")
    window.see("FLUX.1 dev")
    window.choose("Options", "Show gone in the file manager")
    window.see("Plug its drive in.*")
    assert not (tmp_path / "gone").exists()
    window.choose("Options", "Stop using gone")
    window.see("None chosen yet")


def test_set_up_asks_for_consent_and_shows_a_failure(open_window, home):
    window = open_window(script=WINDOW_SCRIPTS / "observed_radeon.py")
    window.see("Welcome to Impasto")
    window.see(".*Radeon RX 6800.*")
    window.see("ZLUDA .* is made by others.*licence.*")
    window.click("Set up")
    assert not (home / "attempts").exists()
    for verb in ("Set up", "Try again"):
        window.see(verb)
        window.click("Download ZLUDA.*")
        window.click(verb)
        if verb == "Set up":
            window.see("The mirror did not answer.")
            window.see(".*fetching torch.*")
    window.see(".*It passed its self-test.")
    window.see("Try the demo")
    assert (home / "attempts").read_text() == "consent\nconsent\n"


def test_it_follows_the_desktop_scale_and_a_decimal_comma(open_window, remember, tmp_path):
    remember()
    source = tmp_path / "comma"
    source.write_text(
        'LC_NUMERIC\ndecimal_point ","\nthousands_sep ""\ngrouping -1\nEND LC_NUMERIC\n'
    )
    letters = "".join(f"<U{code:04X}> \\x{code:02x}\n" for code in range(128))
    (tmp_path / "map").write_text(f"<code_set_name> ASCII\nCHARMAP\n{letters}END CHARMAP\n")
    options = ["-c", "-f", tmp_path / "map", "-i", source, tmp_path / "xx_XX"]
    subprocess.run(["localedef", *options], capture_output=True)
    comma = {"LOCPATH": str(tmp_path), "LC_NUMERIC": "xx_XX", "LC_ALL": "", "LANG": "C"}
    code = "import locale; locale.setlocale(locale.LC_ALL, ''); print(locale.str(0.5))"
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ | comma) == b"0,5\n"
    with virtual_screen(1920, 1080) as display:
        window = open_window(display, GDK_SCALE="2", **comma)
        window.see("Choose a folder")
        window.press("ctrl+2")
        assert window.see("Train").x > 2 * 64
        window.see("Start training")
        window.scroll(window.see("Model"), 10)
        window.see("Sample prompts")
        window.press("ctrl+6")
        window.scroll(window.see("Training"), 10)
        window.see("Scale: as the desktop")
        window.close()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can be without a display.")
def test_without_a_display_it_says_so(impasto):
    bare = {name: value for name, value in os.environ.items() if name != "DISPLAY"}
    message = impasto(status=1, env=bare).stderr
    assert "The window cannot open" in message
    assert "impasto --help" in message


def test_without_tkinter_the_commands_still_work(impasto, tmp_path, pictures):
    (tmp_path / "_tkinter.py").write_text("raise ImportError('libtk8.6.so is missing')")
    without = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert "needs tkinter" in impasto(status=1, env=without).stderr
    assert len(json.loads(impasto("scan", pictures, "--json", env=without).stdout)["items"]) == 12
