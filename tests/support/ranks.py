"""Ranks that go through several jobs on any plan, so that they import torch only once."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from impasto.engine import jobs
from impasto.engine.distributed import communication
from impasto.engine.distributed.process_group import ProcessGroup
from impasto.engine.link import Interrupted, RunLink
from impasto.engine.training.full import FullTrainer
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.processes.ranks import Rank
from impasto.runs.processes.supervisor import Attempt, Limits
from impasto_system.progress import SILENT
from tests.support.rig import Rig, assert_near


class Pair:
    """One job for a single process, and the same for ranks, which pause it once and resume."""

    def __init__(self, folder, name, model, pictures, both, for_ranks, split=None, **plan):
        self.alone = Rig(folder / f"{name}-alone", model, pictures, both, **plan)
        self.joint = Rig(folder / name, model, pictures, [*both, *for_ranks], **plan)
        self.case = {"name": name, "model": model, "pictures": pictures, "split": split}
        self.case |= {"set": [*both, *for_ranks], "plan": plan}

    def assert_agrees(self, share):
        """The weights' change, the losses, and all that the optimizer's file holds."""
        alone, joint = self.alone, self.joint
        start = _first_weights(alone.training)
        alone.train()
        expected, found = (find_checkpoint(rig.run) for rig in (alone, joint))
        assert_near(
            _flat(load_file(found.path)) - start, _flat(load_file(expected.path)) - start, share
        )
        wanted, kept = load_file(expected.optimizer_path), load_file(found.optimizer_path)
        assert {n: (t.shape, t.dtype) for n, t in kept.items()} == {
            n: (t.shape, t.dtype) for n, t in wanted.items()
        }
        # With graphs a step is logged, and so the pause asked for, once the next is under way.
        assert [event.step for event in joint.events("training")] == [0, 2 + joint.plan.graph]
        for kind, key in (("step", "loss"), ("step", "gradient_norm"), ("validation", "loss")):
            ours, theirs = ([getattr(e, key) for e in rig.events(kind)] for rig in (joint, alone))
            assert ours == pytest.approx(theirs, rel=share)
        ours, theirs = ([r for e in rig.events("step") for r in e.rows] for rig in (joint, alone))
        assert [row[:2] for row in ours] == [row[:2] for row in theirs]
        # A loss between prompts is no picture's.
        assert bool(ours) != alone.settings.slider.has_prompts
        assert [row.loss for row in ours] == pytest.approx([row.loss for row in theirs], rel=share)
        assert joint.notices() == alone.notices()
        assert len(joint.events("sample")) >= len(alone.events("sample"))


def _first_weights(training):
    if isinstance(training, FullTrainer):
        return _flat(training.denoiser.module.state_dict())
    return _flat({name: torch.tensor(array) for name, array in training.snapshot()[0].items()})


def _flat(tensors):
    return torch.cat([tensors[name].cpu().float().flatten() for name in sorted(tensors)])


def run_ranks(count, folder, cases):
    """Each has a home of its own, and only the first sees the runs, as on separate machines."""
    ranks = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tests.support.ranks",
                json.dumps([n, count, folder, cases], default=str),
            ],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"IMPASTO_HOME": str(folder / f"home-{n}")},
        )
        for n in range(count)
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


def _train(number, heartbeat, rig, split, pause_at=None):
    group = ProcessGroup(heartbeat, rig.device, split)
    if number:
        _, batches, own = jobs.prepare(rig.family, rig.data, rig.plan, rig.device, SILENT, 0, group)
        group.follow(own, batches)
        return
    with contextlib.closing(RunLink(rig.run)) as link, contextlib.suppress(Interrupted):
        emit = link.emit

        def emit_and_pause(event):
            emit(event)
            if event.kind == "step" and event.step == pause_at:
                link.request("pause")

        link.emit = emit_and_pause
        jobs.train(link, rig.settings, rig.model, rig.data, rig.plan, rig.device, group)


def _main(number, count, folder, cases):
    place = {"number": number, "count": count, "local_number": number, "local_count": count}
    rank = Rank(**place, backend="cpu", gpu=None, device_key="cpu", device_name="CPU")
    communication.connect(
        Attempt(rank=rank, run=folder, owner=None, number=0, limits=Limits(), folder=folder)
    )
    heartbeat = communication.Heartbeat()
    for case in cases:
        run = Path(folder, f"{case['name']}-{number}" if number else case["name"])
        rig = Rig(run, Path(case["model"]), Path(case["pictures"]), case["set"], **case["plan"])
        _train(number, heartbeat, rig, case["split"], pause_at=2)
        _train(number, heartbeat, rig, case["split"])
    communication.from_all(None)
    os._exit(0)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
