"""How ranks talk: small messages on the CPU, and tensors on their own devices."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from impasto.engine.device.oom import is_oom
from impasto.engine.link import Interrupted
from impasto.runs.processes.supervisor import Attempt, AttemptResult
from impasto_system.errors import ImpastoError, Refused

T = TypeVar("T")
_TIME_TO_GATHER = timedelta(minutes=30)
# A rank may wait through a download or a long round of samples. The pulse tells if it is in vain.
_TIME_TO_WAIT = timedelta(days=7)
_TIME_FOR_A_PULSE = timedelta(minutes=2)
_TIME_FOR_TENSORS = timedelta(minutes=30)
_SECONDS_BETWEEN_PULSES = 0.2
_SECONDS_TO_HEAR = 3
_LOST = AttemptResult(
    outcome="failed",
    cause="Another rank of the run ended, or its machine cannot be reached.",
    remedy="The output of torchrun on the other machines says why.",
)


class RankLost(Interrupted):
    """Another rank has ended the attempt. The pulse knows why."""

    def __init__(self) -> None:
        super().__init__("failed")


class OutOfStep(Exception):
    """Shared work broke off on this rank, so no more is possible. Its cause says why."""


def connect(attempt: Attempt) -> None:
    """Returns when all ranks have come."""
    rank = attempt.rank
    if not (dist.is_available() and dist.is_gloo_available()):
        raise Refused(
            f"torch {torch.__version__} was built without torch.distributed, which several GPUs "
            "need.",
            "Train on one GPU, or run `impasto setup` for a newer build.",
        )
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        is_chosen = rank.under_torchrun and (name in os.environ or rank.count > rank.local_count)
        if not is_chosen:
            os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        store = _store_for(attempt)
        store.set(f"here/{rank.number}", "")
        store.wait([f"here/{number}" for number in range(rank.count)], _TIME_TO_GATHER)
        dist.init_process_group(
            "gloo", store=store, rank=rank.number, world_size=rank.count, timeout=_TIME_TO_WAIT
        )
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise ImpastoError(
            f"{rank} could not reach the other ranks: {reason}.",
            "Start torchrun on every machine, and set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME "
            "to the network that joins them.",
        ) from error


def _store_for(attempt: Attempt) -> Any:
    # torch's annotations leave its stores out.
    stores: Any = dist
    if not attempt.rank.under_torchrun:
        return stores.FileStore(str(attempt.folder / "store"), attempt.rank.count)
    store, *_ = next(stores.rendezvous("env://", timeout=_TIME_TO_GATHER))
    # torchrun's store outlasts the attempts.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return stores.PrefixStore(f"impasto/{restarts}/{attempt.number}", store)


def tensor_group(device: torch.device) -> Any:
    """ROCm's RCCL answers to the name of NCCL."""
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    if not dist.is_backend_available(backend):
        raise Refused(
            f"torch {torch.__version__} was built without {backend}, which joins these GPUs.",
            "Train on one GPU, and queue another run on the other.",
        )
    return dist.new_group(backend=backend, timeout=_TIME_FOR_TENSORS)


def from_all(value: T, group: Any = None) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


def from_one(value: T, source: int = 0) -> T:
    box = [value]
    dist.broadcast_object_list(box, source)
    return box[0]


class Heartbeat:
    """Threads that stay in touch whatever the ranks are doing, and so agree on how it all ends."""

    def __init__(self) -> None:
        # The first that any rank came to.
        self.verdict: AttemptResult | None = None
        # Set by this rank, and by any rank.
        self.asks_pause = self.is_pause_asked = False
        self._own: AttemptResult | None = None
        self._over = threading.Event()
        self._group = dist.new_group(backend="gloo", timeout=_TIME_FOR_A_PULSE)
        threading.Thread(target=self._beat, daemon=True).start()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the attempt is over."""
        return self._over.wait(seconds)

    def conclude(self, own: AttemptResult | None) -> AttemptResult:
        self._own = own
        self.wait()
        assert self.verdict is not None
        return self.verdict

    def _beat(self) -> None:
        while self.verdict is None:
            time.sleep(_SECONDS_BETWEEN_PULSES)
            try:
                news = from_all((self._own, self.asks_pause), self._group)
            except RuntimeError:
                news = [(_LOST, False)]
            self.is_pause_asked = any(asks for _, asks in news)
            self.verdict = next((verdict for verdict, _ in news if verdict), None)
        self._over.set()


class Rpc:
    """The leader names a function, and every rank calls its own with the same arguments."""

    def __init__(self, pulse: Heartbeat) -> None:
        self._pulse = pulse
        self._functions: dict[str, Callable[..., Any]] = {}
        self._failure: BaseException | None = None

    @property
    def is_in_step(self) -> bool:
        return self._failure is None and self._pulse.verdict is None

    def offer(self, *functions: Callable[..., Any]) -> None:
        self._functions |= {function.__qualname__: function for function in functions}

    def give(self, function: Callable[..., T], *shared: Any, **own: Any) -> T:
        """Keyword arguments are the leader's alone."""
        if self._pulse.verdict:
            raise RankLost
        if self._failure:
            raise OutOfStep from self._failure
        try:
            from_one((function.__qualname__, shared))
            return function(*shared, **own)
        except BaseException as error:
            self._failure = error
            is_unexplained = isinstance(error, RuntimeError) and not is_oom(error)
            if is_unexplained and self._pulse.wait(_SECONDS_TO_HEAR):
                raise RankLost from error
            raise

    def follow(self) -> None:
        order: tuple[str, tuple[Any, ...]] | None
        while order := from_one(None):
            self._functions[order[0]](*order[1])

    def dismiss(self) -> None:
        if self.is_in_step:
            with contextlib.suppress(RuntimeError):
                from_one(None)
        self._functions.clear()
