"""How ranks talk: small messages on the CPU, and tensors on their own devices."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from impasto.engine.device.oom import is_oom
from impasto.engine.link import Interrupted
from impasto.runs.events import Ended
from impasto.runs.processes.supervisor import Attempt, AttemptResult
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused

T = TypeVar("T")
_TIME_TO_GATHER = timedelta(minutes=30)
# A rank may wait through a download or many samples. The heartbeat detects a lost rank.
_TIME_TO_WAIT = timedelta(days=7)
_TIME_FOR_A_BEAT = timedelta(minutes=2)
_TIME_FOR_TENSORS = timedelta(minutes=30)
_SECONDS_BETWEEN_BEATS = 0.2
_SECONDS_TO_HEAR = 3
_LOST = ImpastoError(
    "Another rank of the run ended, or its machine cannot be reached.",
    "The output of torchrun on the other machines says why.",
)


class RankLost(Interrupted):
    """Another rank has ended the attempt. The heartbeat knows why."""

    def __init__(self) -> None:
        super().__init__("failed")


class OutOfStep(Exception):
    """A collective call failed on this rank, so no more are possible. `__cause__` says why."""


def connect(attempt: Attempt) -> None:
    """Join the other ranks, and return when all have come."""
    rank = attempt.rank
    if not (dist.is_available() and dist.is_gloo_available()):
        raise Refused(
            f"torch {torch.__version__} was built without torch.distributed, which several GPUs "
            "need.",
            "Train on one GPU.",
            action("get a newer build", "setup"),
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
    """Make the process group for GPU tensors. On ROCm, the NCCL backend is RCCL."""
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


def from_leader(compute: Callable[[], T]) -> T:
    """Compute a value on rank 0, which alone sees the run's folder, and send it to all."""
    return cast(T, from_one(None if dist.get_rank() else compute()))


def exchange(
    outgoing: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]], group: Any
) -> list[torch.Tensor]:
    """Send each rank its own tensor, in one all-to-all. `shapes` are those of the received ones."""
    sent = torch.cat([tensor.flatten() for tensor in outgoing])
    sizes = [math.prod(shape) for shape in shapes]
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [tensor.numel() for tensor in outgoing], group)
    return [part.view(shape) for part, shape in zip(received.split(sizes), shapes, strict=True)]


class Heartbeat:
    """A background thread on each rank, through which all agree on how the attempt ends."""

    def __init__(self) -> None:
        # The first result that any rank reported.
        self.result: AttemptResult | None = None
        # Whether this rank asks for a pause, and whether any rank does.
        self.asks_pause = self.is_pause_asked = False
        self._own: AttemptResult | None = None
        self._over = threading.Event()
        self._group = dist.new_group(backend="gloo", timeout=_TIME_FOR_A_BEAT)
        threading.Thread(target=self._beat, daemon=True).start()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for the attempt to end, and return whether it has."""
        return self._over.wait(seconds)

    def conclude(self, own: AttemptResult | None) -> AttemptResult:
        self._own = own
        self.wait()
        assert self.result is not None
        return self.result

    def _beat(self) -> None:
        while self.result is None:
            time.sleep(_SECONDS_BETWEEN_BEATS)
            try:
                news = from_all((self._own, self.asks_pause), self._group)
            except RuntimeError:
                news = [(Ended.failed(_LOST), False)]
            self.is_pause_asked = any(asks for _, asks in news)
            self.result = next((result for result, _ in news if result), None)
        self._over.set()


class Rpc:
    """The leader names a function, and every rank calls its own with the same arguments."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._functions: dict[str, Callable[..., Any]] = {}
        self._failure: BaseException | None = None

    @property
    def is_in_step(self) -> bool:
        return self._failure is None and self._heartbeat.result is None

    def offer(self, *functions: Callable[..., Any]) -> None:
        self._functions |= {function.__qualname__: function for function in functions}

    def call(self, function: Callable[..., T], *shared: Any, **own: Any) -> T:
        """Call it on every rank. Keyword arguments are the leader's alone."""
        if self._heartbeat.result:
            raise RankLost
        if self._failure:
            raise OutOfStep from self._failure
        try:
            from_one((function.__qualname__, shared))
            return function(*shared, **own)
        except BaseException as error:
            self._failure = error
            is_unexplained = isinstance(error, RuntimeError) and not is_oom(error)
            if is_unexplained and self._heartbeat.wait(_SECONDS_TO_HEAR):
                raise RankLost from error
            raise

    def serve(self) -> None:
        request: tuple[str, tuple[Any, ...]] | None
        while request := from_one(None):
            name, arguments = request
            self._functions[name](*arguments)

    def dismiss(self) -> None:
        if self.is_in_step:
            with contextlib.suppress(RuntimeError):
                from_one(None)
        self._functions.clear()
