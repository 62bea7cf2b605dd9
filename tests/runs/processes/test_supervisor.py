"""What a rank tells its supervisor."""

import pytest

from impasto.runs.events import Ended
from impasto.runs.processes.ranks import Rank
from impasto.runs.processes.supervisor import Attempt, Limits, Retry
from impasto_system.actions import action
from impasto_system.errors import Refused


@pytest.mark.parametrize(
    "result",
    [
        Retry(reason="It ran out of memory.", limits=Limits(vram_gib=7.5, graphs=False)),
        Ended.failed(Refused("No.", "Use one GPU.", action("get a newer build", "setup"))),
    ],
    ids=["a retry with one limit open", "a failure with an action"],
)
def test_a_result_arrives_as_it_was_sent(tmp_path, result):
    place = {"number": 0, "count": 2, "local_number": 0, "local_count": 2}
    rank = Rank(**place, backend="cpu", gpu=None, device_key="cpu", device_name="CPU")
    attempt = Attempt(
        rank=rank, run=tmp_path, owner=None, number=0, limits=Limits(), folder=tmp_path
    )
    Attempt.model_validate_json(attempt.model_dump_json()).write_result(result)
    assert attempt.read_result() == result
