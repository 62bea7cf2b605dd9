"""A rank's life: meet the others, work, agree on how it ended, and leave without fail."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, get_args

from impasto.dataset.examples.training_set import build_training_set
from impasto.engine.libraries import import_libraries
from impasto.engine.link import Interrupted, RunLink
from impasto.engine.main import explain, peak_gib, set_variables
from impasto.machine.capabilities import measure_capabilities
from impasto.models.lookup import fetch_model
from impasto.planning.forecast import require_fit_before_download
from impasto.runs.folder import RunFolder
from impasto.runs.processes import commands
from impasto.runs.processes.supervisor import GRACE_SECONDS, Attempt, AttemptResult, log_of
from impasto_backends.activation import activate
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import write_atomically
from impasto_system.progress import SILENT, Reporter

if TYPE_CHECKING:
    from impasto.engine.distributed.communication import Heartbeat


def main(argument: str) -> NoReturn:
    faulthandler.enable()
    threading.Thread(target=_leave_with_the_supervisor, daemon=True).start()
    set_variables()
    _Life(Attempt.model_validate_json(argument)).live()


class _LeaderLink(RunLink):
    """Also interrupts the work when another rank asks for a pause, or has ended."""

    pulse: "Heartbeat | None" = None
    _has_told = False

    def check_interrupted(self) -> None:
        if self.pulse and self.pulse.is_pause_asked:
            self.request("pause")
        # Only once, since saving reports its progress too.
        if self.pulse and self.pulse.verdict and not self._has_told:
            self._has_told = True
            raise Interrupted("failed")
        super().check_interrupted()


class _Life:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._rank, self._run = attempt, attempt.rank, RunFolder(attempt.run)
        self._link = None if self._rank.number else _LeaderLink(self._run, attempt.owner)
        self._pulse: Heartbeat | None = None

    def live(self) -> NoReturn:
        own = self._own_verdict()
        verdict = self._pulse.conclude(own) if self._pulse else own
        assert verdict is not None
        if self._link and verdict.outcome == "again":
            self._pass_on_requests(self._link)
        # The leader has exported by then, whatever became of the others.
        self._leave(own if own and own.outcome == "finished" else verdict)

    def _own_verdict(self) -> AttemptResult | None:
        try:
            return self._work()
        except Interrupted as interruption:
            return AttemptResult(outcome=interruption.outcome)
        except Exception as error:
            if self._pulse and self._pulse.wait(0.5):
                return None
            is_refused = isinstance(error, Refused)
            if not is_refused:
                traceback.print_exc()
            log = log_of(self._run, self._rank)
            known = error if isinstance(error, ImpastoError) else explain(error, log)
            is_general = is_refused and not self._rank.under_torchrun
            cause = known.cause if is_general else f"{self._rank}: {known.cause}"
            return AttemptResult(
                outcome="failed", cause=cause, remedy=known.remedy, refused=is_refused
            )

    def _work(self) -> AttemptResult | None:
        rank, link = self._rank, self._link
        reporter: Reporter = link or SILENT
        activate(rank.backend, rank.gpu)
        reporter.progress("Starting PyTorch")
        from impasto.engine.distributed import communication

        meeting = ThreadPoolExecutor(1).submit(communication.connect, self._attempt)
        while not wait([meeting], 0.1).done:
            reporter.progress("Waiting for the other GPUs")
        meeting.result()
        pulse = self._watch(communication.Heartbeat())
        settings = communication.from_one(self._run.settings() if link else None)
        assert settings is not None
        source = settings.model.source
        if link:
            require_fit_before_download(
                settings, lambda spec: build_training_set(settings, spec.bucket_step, link)
            )
        # One download for each machine.
        model = None if rank.local_number else fetch_model(source, reporter, settings.model)
        communication.from_all(None)
        model = model or fetch_model(source, SILENT, settings.model)
        capabilities = measure_capabilities(
            Path(sys.executable), rank.backend, rank.gpu, model, settings, reporter
        )
        # The probe may have taught the backend a workaround.
        activate(rank.backend, rank.gpu)
        import_libraries()
        from impasto.engine.distributed import job

        return job.train(self._attempt, link, pulse, settings, model, capabilities)

    def _watch(self, pulse: "Heartbeat") -> "Heartbeat":
        def leave_if_stuck() -> None:
            pulse.wait()
            time.sleep(GRACE_SECONDS)
            assert pulse.verdict
            self._leave(pulse.verdict)

        self._pulse = pulse
        if self._link:
            self._link.pulse = pulse
        # Until now there was nothing to save, and the signals simply ended the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(pulse, "asks_pause", True))
        threading.Thread(target=leave_if_stuck, daemon=True).start()
        return pulse

    def _pass_on_requests(self, link: RunLink) -> None:
        """To the next attempt's leader."""
        for command in filter(link.take, get_args(commands.Command)):
            with contextlib.suppress(ImpastoError):
                commands.send(self._run, command)

    def _leave(self, verdict: AttemptResult) -> NoReturn:
        try:
            text = verdict.model_copy(update={"peak_gib": peak_gib()}).model_dump_json()
            write_atomically(self._attempt.verdict_file, text, durable=False)
            if self._link:
                self._link.close()
        finally:
            os._exit(int(verdict.outcome == "failed"))


def _leave_with_the_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
