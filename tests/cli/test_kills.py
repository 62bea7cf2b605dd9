"""A few of the hundred kills of `benchmarks/kills.py`."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.heavy


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded torch")
def test_kills_in_caching_training_and_saving_lose_nothing(pytestconfig):
    script = pytestconfig.rootpath / "benchmarks/kills.py"
    done = subprocess.run(
        [sys.executable, script, "--kills", "5", "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    said = json.loads(done.stdout)
    assert (said["kills"], said["faults"], said["largest_weight_difference"]) == (5, [], 0)
    assert min(said["inside_a_write"][stage] for stage in ("caching", "saving")) >= 1
