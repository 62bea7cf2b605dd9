"""What the Train page shows around its fields."""

from impasto.gui.state.estimate import estimate
from impasto.gui.state.guidance import Guidance, changes, folder_facts
from impasto.gui.state.model_shelf import ModelShelf
from impasto.machine.model_list import Fit
from impasto.models.specs import family_spec
from impasto.settings.form import FolderForm, SettingsForm
from impasto.settings.overrides import merge


def test_a_changed_setting_stays_in_sight_whatever_else_is_wrong():
    form = SettingsForm(values={"data.frames": "9", "train.method": "full", "train.seed": "x"})
    guidance = Guidance.of(form, form.problems(), family_spec("sdxl"), None)
    assert {"data.fps", "adapter.rank"} <= guidance.hidden(form)
    assert "data.frames" in guidance.unused.keys() - guidance.hidden(form)
    assert guidance.unused["adapter.factor"] == "It needs Method to be lokr."
    assert guidance.problems["train.seed"].startswith("Training seed cannot be 'x'")
    assert changes(form, without=["train.method"]) == ["Frames: 9", "Training seed: x"]


def test_a_typed_value_is_never_shown_as_the_automatic_one(overrides):
    expected = estimate(merge(overrides, {"validation": {"pictures": 2}}))
    guidance = Guidance.of(SettingsForm(), {}, None, expected)
    assert guidance.automatic("train.steps") == "auto"
    assert guidance.automatic("adapter.rank") == "auto: 8"
    # 1,000 steps, of 2 out of 10 pictures each.
    assert guidance.automatic("train.epochs") == "about 200"
    folder = FolderForm(path="a", options={"trigger": "ohwx"})
    facts = folder_facts(folder, expected.folders[0]).split()
    assert facts == ["10", "pictures", "×", "1", "repeat", "·", "Trigger", "word:", "ohwx"]


def test_the_lengths_replace_each_other():
    form = SettingsForm(values={"train.steps": "5", "adapter.rank": "4"})
    form.set("train.minutes", "")
    assert form.get("train.steps") == "5"
    form.set("train.minutes", "20")
    assert form.values == {"adapter.rank": "4", "train.minutes": "20"}


def test_the_list_of_models_is_narrowed_and_planned_again():
    shelf = ModelShelf(fits={"sd15": Fit("fits", "", ""), "sdxl": Fit("does_not_fit", "", "")})
    assert [each.source for each in shelf.found("", "fits")] == ["sd15"]
    assert [each.source for each in shelf.found("ANIME merges", "all")] == ["illustrious-0.1"]
    assert shelf.found("", "here") == []
    shelf.plan_for({})
    assert {"sd15", "sdxl"} & shelf.unplanned() == {"sdxl"}
    shelf.plan_for({"gpu": "1"})
    assert "sd15" in shelf.unplanned()
