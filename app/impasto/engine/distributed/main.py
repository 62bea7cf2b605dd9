"""A rank's entry point: join the others, train, agree on the outcome, and always exit."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TYPE_CHECKING, NoReturn, get_args

from impasto.engine import process
from impasto.engine.link import Interrupted, RunLink
from impasto.models.lookup import fetch_model
from impasto.planning.forecast import require_fit_before_download
from impasto.runs.events import Ended
from impasto.runs.folder import RunFolder
from impasto.runs.processes import commands
from impasto.runs.processes.supervisor import GRACE_SECONDS, Attempt, AttemptResult, Retry, log_of
from impasto_backends.activation import activate
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import SILENT, Reporter

if TYPE_CHECKING:
    from impasto.engine.distributed.communication import Heartbeat


def main(argument: str) -> NoReturn:
    process.set_up_process()
    threading.Thread(target=_leave_with_the_supervisor, daemon=True).start()
    _RankProcess(Attempt.model_validate_json(argument)).run()


class _LeaderLink(RunLink):
    """Also interrupts the work when another rank asks for a pause, or has ended."""

    heartbeat: "Heartbeat | None" = None
    _has_told = False

    def check_interrupted(self) -> None:
        if self.heartbeat and self.heartbeat.is_pause_asked:
            self.request("pause")
        # Interrupt only once, since the save that follows reports progress through here too.
        if self.heartbeat and self.heartbeat.result and not self._has_told:
            self._has_told = True
            raise Interrupted("failed")
        super().check_interrupted()


class _RankProcess:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._rank, self._run = attempt, attempt.rank, RunFolder(attempt.run)
        self._link = None if self._rank.number else _LeaderLink(self._run, attempt.owner)
        self._heartbeat: Heartbeat | None = None

    def run(self) -> NoReturn:
        try:
            own = self._train()
        except Interrupted as interruption:
            own = Ended(outcome=interruption.outcome)
        except Exception as error:
            own = self._failure(error)
        result = self._heartbeat.conclude(own) if self._heartbeat else own
        assert result is not None
        if self._link and isinstance(result, Retry):
            # Put the unhandled commands back for the next attempt's leader.
            for command in filter(self._link.take, get_args(commands.Command)):
                with contextlib.suppress(ImpastoError):
                    commands.send(self._run, command)
        # A leader that finished has exported already, whatever became of the other ranks.
        self._leave(own if isinstance(own, Ended) and own.outcome == "finished" else result)

    def _failure(self, error: Exception) -> Ended | None:
        """Explain an error, unless it only follows from another rank's end."""
        if self._heartbeat and self._heartbeat.wait(0.5):
            return None
        if not isinstance(error, Refused):
            traceback.print_exc()
        ended = Ended.failed(process.explain(error, log_of(self._run, self._rank)))
        if self._rank.under_torchrun or not ended.refused:
            ended.cause = f"{self._rank}: {ended.cause}"
        return ended

    def _train(self) -> AttemptResult | None:
        rank, link = self._rank, self._link
        reporter: Reporter = link or SILENT
        activate(rank.backend, rank.gpu)
        reporter.progress("Starting the engine")
        from impasto.engine.distributed import communication

        meeting = ThreadPoolExecutor(1).submit(communication.connect, self._attempt)
        while not wait([meeting], 0.1).done:
            reporter.progress("Waiting for the other GPUs")
        meeting.result()
        self._watch(heartbeat := communication.Heartbeat())
        settings = communication.from_leader(self._run.settings)
        if link:
            require_fit_before_download(settings, partial(process.read_data, link, settings))
        # One download for each machine.
        source = settings.model.source
        model = None if rank.local_number else fetch_model(source, reporter, settings.model)
        communication.from_all(None)
        model = model or fetch_model(source, SILENT, settings.model)
        device = process.start_device(rank.backend, rank.gpu, model, settings, reporter)
        from impasto.engine.distributed import job

        return job.train(self._attempt, link, heartbeat, settings, model, device)

    def _watch(self, heartbeat: "Heartbeat") -> None:
        def leave_if_stuck() -> None:
            heartbeat.wait()
            time.sleep(GRACE_SECONDS)
            assert heartbeat.result
            self._leave(heartbeat.result)

        self._heartbeat = heartbeat
        if self._link:
            self._link.heartbeat = heartbeat
        # Until now there was nothing to save, and the signals simply ended the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(heartbeat, "asks_pause", True))
        threading.Thread(target=leave_if_stuck, daemon=True).start()

    def _leave(self, result: AttemptResult) -> NoReturn:
        try:
            if isinstance(result, Ended):
                result.peak_gib = process.peak_gib()
            self._attempt.write_result(result)
            if self._link:
                self._link.close()
        finally:
            os._exit(int(isinstance(result, Ended) and result.outcome == "failed"))


def _leave_with_the_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
