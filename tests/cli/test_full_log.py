import os

import pytest

from tests.support.waiting import state_of

pytestmark = pytest.mark.heavy

resource = pytest.importorskip("resource")


@pytest.mark.slow
def test_a_log_that_takes_no_more_does_not_hide_why_a_run_failed(impasto, job, tmp_path):
    """The system itself refuses every write to the log, as it is at the limit for a file's size."""
    limit, log = 2**26, tmp_path / "run/engine.log"
    log.parent.mkdir()
    log.touch()
    os.truncate(log, limit)
    said = impasto(
        *("train", *job("run", "train.learning_rate=1e30")),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        status=1,
    )
    assert "train.learning_rate" in said.stderr
    assert state_of(log.parent).step
    assert log.stat().st_size == limit
