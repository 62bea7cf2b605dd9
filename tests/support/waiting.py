import time

from impasto.runs.folder import RunFolder
from impasto.runs.state import read_state


def wait_for(condition, pause=0.02, limit=300):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + limit
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


def state_of(folder):
    return read_state(RunFolder(folder))


def wait_for_step(folder, step):
    def has_reached():
        state = state_of(folder)
        assert state.status != "failed", state.ended
        return state.step >= step

    wait_for(has_reached)
