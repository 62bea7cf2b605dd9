import json
import os

import pytest

from tests.support.probing import seed_fault

pytestmark = pytest.mark.heavy


@pytest.mark.slow
def test_the_full_check_trains_each_kind_and_writes_a_report(impasto, tmp_path, home):
    said = impasto("doctor", "--full", "--report", tmp_path / "report.json").stdout
    assert "All checks passed." in said
    text = (tmp_path / "report.json").read_text()
    found = json.loads(text)["full_check"]
    assert found["checks"]["training step"].startswith("Passed. diffusers")
    assert [each["steps_timed"] for each in found["trainings"].values()] == [6, 6, 6]
    assert not list(home.glob("**/models--*"))


@pytest.mark.slow
def test_a_fault_goes_into_the_report(impasto, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    seed_fault(tmp_path, "right = F.linear\nF.linear = lambda *inputs: right(*inputs) * 1.01")
    impasto("doctor", "--full", "--report", tmp_path / "report.json", status=1)
    (problem,) = json.loads((tmp_path / "report.json").read_text())["full_check"]["problems"]
    assert "wrong numbers in fp32" in problem
