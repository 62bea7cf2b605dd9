import json
import os
import sys

import numpy as np
import psutil
import pytest

from impasto.runs.checkpoints import list_checkpoints, write_checkpoint
from impasto.runs.folder import RunFolder
from tests.support.recorded_runs import describe, lora


@pytest.mark.skipif(sys.platform != "linux", reason="The limit on address space is Linux's")
def test_a_checkpoint_too_large_to_map_is_still_found(tmp_path):
    """On Windows, a mapped file counts against the paging file."""
    import resource

    run, about = RunFolder(tmp_path), describe("flux1", method="full")
    notes = {"impasto_format": "2", "impasto": about.model_dump_json()}
    tensor = {"dtype": "U8", "shape": [2**34], "data_offsets": [0, 2**34]}
    header = json.dumps({"__metadata__": notes, "a": tensor}).encode()
    run.checkpoints.mkdir()
    for path in (run.checkpoints / f"step-000003.{end}" for end in ("weights", "optimizer")):
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(path, 8 + len(header) + 2**34)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**32, limits[1]))
    try:
        found = [(saved.step, saved.has_optimizer()) for saved in list_checkpoints(run)]
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert found == [(3, True)]


@pytest.mark.parametrize("change", [-1, 1])
def test_a_file_of_the_wrong_length_is_passed_over(tmp_path, change):
    run = RunFolder(tmp_path)
    for step in (1, 2):
        write_checkpoint(run, describe("sd15", step=step), lora(1), {"step": np.ones(1)})
    older, newer = list_checkpoints(run)
    for path in (older.optimizer_path, newer.path):
        os.truncate(path, path.stat().st_size + change)
    assert [(saved.step, saved.has_optimizer()) for saved in list_checkpoints(run)] == [(1, False)]
