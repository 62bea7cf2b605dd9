import json

import pytest

pytestmark = pytest.mark.slow


def test_a_run_that_drew_nothing_is_judged_afterwards(impasto, job, tmp_path):
    quick = "train.steps=2", "save.every=1", "sample.steps=2", "data.resolution=64"
    impasto("train", *job("run", *quick, "judge.model=none", family="sd15"), "--trigger", "ohwx")
    said = json.loads(impasto("judge", tmp_path / "run", "--rounds", 3, "--json").stdout)
    assert (said["verdict"], said["best"], said["by_colour_alone"]) == ("undertrained", 2, True)
    assert [each.pop("step") for each in said["checkpoints"]] == [1, 2]
    assert set(said["checkpoints"][0]) == {"likeness", "following", "copying", "leak"}
    status = impasto("status", tmp_path / "run").stdout
    assert "finished at step 2" in status
    assert said["sentence"] in status
