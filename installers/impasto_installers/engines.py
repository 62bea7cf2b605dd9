"""Chooses the Python that runs the engine, and its device. Quick, since it only reads files."""

import importlib.metadata
import importlib.util
from dataclasses import dataclass
from pathlib import Path

from impasto_backends.base import InstallPlan
from impasto_backends.registry import Choice, get_backend
from impasto_installers.environments import (
    current_environment,
    environment_for,
    environments_folder,
    read_torch_build,
)
from impasto_installers.machine import Machine, refusal
from impasto_installers.project import names_of, running_project
from impasto_system.actions import action
from impasto_system.children import own_python
from impasto_system.errors import Refused

_CPU_INSTEAD = action("train on the CPU instead", "set", "device.backend=cpu")


@dataclass(frozen=True)
class Engine:
    python: Path
    backend: str
    gpu: int | None
    # This key is safe in a file name, and is the same for a device whichever backend drives it.
    device_key: str
    device_name: str


class NotSetUp(Refused):
    """No engine is ready, and `impasto setup` would fix that."""


class CardUnusable(NotSetUp):
    """The GPU has a problem. The user must fix it, or explicitly choose a slower device."""


class OutOfDate(NotSetUp):
    """Impasto was updated, and now asks for other packages than `engine` has."""

    def __init__(self, engine: Engine, lacking: list[str]) -> None:
        cause = f"The {engine.backend} backend needs an update: it lacks {', '.join(lacking)}."
        super().__init__(cause, "", action("update it", "setup", "--backend", engine.backend))
        self.engine = engine


def choose_engine(backend: str | None, gpu: int | None, machine: Machine | None = None) -> Engine:
    """Find a ready environment, or else this interpreter. None means the best backend or GPU."""
    machine = machine or Machine.detect()
    best, *others = machine.choices(backend, gpu)
    if backend is not None and (problems := machine.plans(best)[0].problems):
        raise refusal(problems[0])
    # A silent fallback to the CPU or an iGPU could waste a night while the card sits idle.
    if backend is None and gpu is None and (obstacle := machine.obstacle()):
        raise CardUnusable(obstacle.cause, obstacle.advice, *obstacle.actions, _CPU_INSTEAD)
    for choice in [best, *(other for other in others if other.card is not None)]:
        if engine := _engine_if_ready(machine, choice):
            return engine
    options = ["--backend", backend] if backend else []
    options += [] if gpu is None else ["--gpu", str(gpu)]
    instead = [_CPU_INSTEAD] if backend is None and best.card else []
    cause = f"Impasto is not set up to train on the {best.device_name}."
    raise NotSetUp(cause, "", action("set it up", "setup", *options), *instead)


def any_engine_python() -> Path | None:
    """Find the Python of any backend's environment, whether or not its GPU works."""
    for record in sorted(environments_folder().glob("*.json")):
        environment = current_environment(record.stem)
        if environment and environment.python.exists():
            running_project().link_into(environment.site_packages)
            return environment.python
    return None


def engine_for(machine: Machine, choice: Choice, python: Path) -> Engine:
    if choice.gpu is not None and choice.card is not None:
        key, name = machine.device_key(choice.gpu), choice.card.label
    elif vendor := get_backend(choice.backend).vendor:
        # The user named a card that detection does not see.
        key, name = f"{vendor}-0", "GPU"
    else:
        key, name = "cpu", "CPU"
    return Engine(python, choice.backend, choice.gpu, key, name)


def _engine_if_ready(machine: Machine, choice: Choice) -> Engine | None:
    plan = machine.plans(choice)[0]
    if plan.problems or not all(download.installed for download in plan.downloads):
        return None
    if environment := environment_for(choice):
        project = running_project()
        project.link_into(environment.site_packages)
        engine = engine_for(machine, choice, environment.python)
        if lacking := project.lacking_in(environment.site_packages):
            raise OutOfDate(engine, lacking)
        return engine
    if (python := own_python()) and _trains_here(plan):
        return engine_for(machine, choice, python)
    return None


def _trains_here(plan: InstallPlan) -> bool:
    """Tell whether this interpreter has the `train` extra, with a torch for this backend."""
    spec = importlib.util.find_spec("torch")
    build = read_torch_build(Path(spec.origin).parents[1]) if spec and spec.origin else None
    if build is None or not build.drives(plan.torch_kind):
        return False
    # Replacement libraries, such as ZLUDA's, fit only the torch build that the plan pins.
    if plan.downloads and build.version != plan.torch_version:
        return False
    project = running_project()
    extra = set(project.requirements("train")) - set(project.requirements())
    installed = importlib.metadata.distributions
    return all(any(any(installed(name=name)) for name in names_of(wanted)) for wanted in extra)
