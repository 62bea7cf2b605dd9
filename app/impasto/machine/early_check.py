"""Measures a GPU's capabilities on a thread, while the engine downloads, scans and imports."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

from impasto.machine.capabilities import Capabilities, Expectation, check_family
from impasto.machine.probe import Probe
from impasto.models.folder import ModelFolder
from impasto.models.specs import FamilySpec
from impasto.settings.schema import Settings
from impasto_system.progress import Cancelled, Reporter, Silent

T = TypeVar("T")
_POLL_S = 0.05


class _Relay(Silent):
    """A reporter that keeps the latest progress for another thread, which can cancel it."""

    def __init__(self) -> None:
        self.latest: tuple[str, int, int | None] | None = None
        self.cancelled = threading.Event()

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        self.raise_if_cancelled()
        self.latest = stage, done, total

    def raise_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled


class EarlyCheck:
    """Starts at once. Only the VAE's check waits for the model's files."""

    def __init__(
        self,
        python: Path,
        backend: str,
        gpu: int | None,
        spec: FamilySpec,
        settings: Settings,
        expected: Expectation | None,
    ) -> None:
        self._relay = _Relay()
        self._model: Future[ModelFolder] = Future()

        def ask(probe: Probe) -> Capabilities:
            return check_family(probe, spec, settings, self._wait_for_model, expected)

        # Made on this thread, since it reads the environment, which imports may change.
        probe = Probe.of(python, backend, gpu, self._relay)
        self._outcome = ThreadPoolExecutor(1).submit(probe.answer, ask)

    def provide(self, model: ModelFolder) -> None:
        """Hand over the model, once all its files are here."""
        self._model.set_result(model)

    def result(self, reporter: Reporter) -> tuple[Capabilities, Probe]:
        """Wait until the probe's process has ended, and give its notices.

        Raises ImpastoError if no path gives correct results.
        """

        def relay() -> None:
            reporter.progress(*self._relay.latest or ("Starting the engine",))

        capabilities, probe = _wait_for(self._outcome, relay)
        probe.give_notices(reporter)
        return capabilities, probe

    def close(self) -> None:
        """End the probe's process, if it is still running."""
        self._relay.cancelled.set()
        wait([self._outcome])

    def _wait_for_model(self) -> ModelFolder:
        model = _wait_for(self._model, self._relay.raise_if_cancelled)
        if vae := model.spec.components.autoencoder:
            # The VAE's file may hold the whole model, and a pause should not wait for its hash.
            hashing = ThreadPoolExecutor(1).submit(model.fingerprint, (vae,))
            _wait_for(hashing, self._relay.raise_if_cancelled)
        return model


def _wait_for(future: Future[T], on_wait: Callable[[], None]) -> T:
    while not wait([future], _POLL_S).done:
        on_wait()
    return future.result()
