"""Prepares the engine process for its backend. Must run before torch is imported."""

import os
from dataclasses import dataclass, replace

from impasto_backends import visibility
from impasto_backends.detection import find_gpus
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_backends.policy import Policy
from impasto_backends.registry import choose_gpu, get_backend

_ALWAYS = {"ORT_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True, kw_only=True)
class Activation:
    gpu: Gpu | None
    # What has to change in the environment.
    variables: dict[str, str]
    policy: Policy


def plan_activation(host: Host, backend: str, gpu: int | None) -> Activation:
    """What `activate` would do, with nothing changed."""
    driver = get_backend(backend)
    gpus = find_gpus(host) if driver.vendor else []
    card = choose_gpu(host, backend, gpu, gpus)
    wanted = _ALWAYS | driver.environment(host, card)
    variables = {name: value for name, value in wanted.items() if name not in host.environ}
    if card is not None:
        variables |= visibility.selection(host, driver, card, gpus)
    policy = replace(driver.policy(host, card), backend=backend)
    return Activation(gpu=card, variables=variables, policy=policy)


def activate(backend: str, gpu: int | None) -> Policy:
    """Set the variables, make the GPU with this index (or the best) device 0, and preload."""
    host = Host()
    activation = plan_activation(host, backend, gpu)
    os.environ.update(activation.variables)
    get_backend(backend).preload(host, activation.gpu)
    return activation.policy
