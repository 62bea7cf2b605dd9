from PIL import Image

from impasto.runs import events
from impasto.runs.folder import RunFolder
from impasto.runs.outputs import samples
from impasto.runs.state import RunState


def test_a_long_runs_grid_keeps_its_size_and_reads_each_sample_once(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(
        samples, "read_picture", lambda path, size: reads.append(path) or Image.new("RGB", size)
    )
    monkeypatch.setattr(Image.Image, "save", lambda *_, **__: None)
    run, state = RunFolder(tmp_path), RunState(best_step=1)
    for step in range(60):
        state.apply(events.Sample(step=step, column="a", prompt="", seed=0, file=str(step)))
        samples.write_grid(run, state, tmp_path / "grid.png")
        held = {int(path.name) for path, _, _ in samples._tiles}
        assert {0, min(step, 1), step} <= held
        assert len(held) <= 26
    assert len(reads) == 60
