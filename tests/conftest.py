import functools
import gc
import itertools
import os
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from tests.support.tiny_models import save_tiny_model

# Tests run side by side, one to a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Many containers set this, and then every command, window and engine compiles Impasto anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# The same examples every time. `--hypothesis-profile=search` tries fifty times as many.
settings.register_profile(
    "everyday",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("everyday")
settings.register_profile("search", settings(), derandomize=False, max_examples=5000)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Only the tests for everyday work.")


def pytest_collection_modifyitems(config, items):
    def is_quick(item):
        return not any(map(item.get_closest_marker, ("heavy", "slow", "wine")))

    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)


def pytest_terminal_summary(terminalreporter, config):
    """With `--durations`, list the slowest files too, since many short tests add up."""
    if count := config.getoption("--durations"):
        seconds = Counter()
        for report in itertools.chain.from_iterable(terminalreporter.stats.values()):
            # A subtest's time is already part of its test's.
            if type(report) is pytest.TestReport:
                seconds[report.fspath] += report.duration
        terminalreporter.section(f"slowest files, of {seconds.total():.0f} s in all")
        for file, total in seconds.most_common(count):
            terminalreporter.line(f"{total:.2f}s {file}")


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """As in an engine, or its collections between stages would take a third of the tests' time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test sees or changes the state of a real installation."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("IMPASTO_HOME", str(folder))
    return folder


@pytest.fixture
def impasto():
    """Run the real command, and check its exit status."""

    def run(*arguments, status=0, **options):
        result = subprocess.run(
            [sys.executable, "-m", "impasto", *map(str, arguments)],
            capture_output=True,
            encoding="utf-8",
            stdin=subprocess.DEVNULL,
            # Only against a hang. On one slow core, the demo takes 13 minutes.
            timeout=1800,
            **options,
        )
        assert result.returncode == status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a family's tiny model. Tests that change one copy it first."""

    @functools.cache
    def folder(family):
        return save_tiny_model(family, tmp_path_factory.mktemp(family.replace("/", "-")))

    return folder
