from pathlib import Path

import pytest

from impasto_installers import environments

pytestmark = pytest.mark.heavy


def test_a_record_that_is_locked_for_a_moment_costs_no_environment(monkeypatch):
    def locked(_):
        raise PermissionError(13, "It is being used by another process")

    used, replaced = environments.new_folder("cuda"), environments.new_folder("cuda")
    for folder in (used, replaced):
        folder.mkdir(parents=True)
    environments.Environment("cuda", used, (), None).switch_in()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", locked)
        environments.remove_leftovers("cuda")
    environments.remove_leftovers("cuda")
    assert (used.exists(), replaced.exists()) == (True, False)
