import threading

from impasto.engine.device.kernel_translation import reporting_compiles
from impasto.engine.link import RunLink
from impasto.runs.folder import RunFolder
from impasto_backends.registry import get_backend
from tests.support.machines import FakeHost
from tests.support.waiting import wait_for

LINE = b"[ZLUDA] Compilation is in progress. Please wait...\r\n"


def test_compiling_shows_as_progress_while_the_work_waits_for_it(tmp_path):
    run = RunFolder(tmp_path)
    run.log.write_bytes(LINE * 5)
    link, threads = RunLink(run), set(threading.enumerate())
    zluda = get_backend("zluda").policy(FakeHost("windows"), None)
    with reporting_compiles(link, zluda), run.log.open("ab", buffering=0) as log:
        link.progress("Encoding pictures", 0, 10)
        log.write(LINE + b"a warning\n" + LINE[:20])
        wait_for(lambda: link.state().progress.stage.startswith("Compiling"))
        assert link.state().progress.done == 1
        link.request("pause")
        log.write(LINE[20:])
        wait_for(lambda: link.state().progress.done == 2)
    assert set(threading.enumerate()) <= threads
    link.close()
