"""Which Python runs the engine, on which device. Quick, since it only reads files."""

import importlib.metadata
import importlib.util
from dataclasses import dataclass
from pathlib import Path

from impasto_backends.base import InstallPlan
from impasto_backends.registry import Choice, get_backend
from impasto_installers.choices import Machine
from impasto_installers.environments import Environment, current_environment
from impasto_installers.project import names_of, running_project
from impasto_installers.torch_build import read_torch_build
from impasto_system.children import own_python
from impasto_system.errors import ImpastoError, Refused

_CPU_INSTEAD = "To train on the CPU instead, add `--set device.backend=cpu`."


@dataclass(frozen=True)
class Engine:
    python: Path
    backend: str
    gpu: int | None
    # Safe in a file name, and the same for one device whichever backend drives it.
    device_key: str
    device_name: str


class NotSetUp(Refused):
    """Set-up would mend this."""


class OutOfDate(NotSetUp):
    """Impasto was updated, and now asks for other packages than `engine` has."""

    def __init__(self, engine: Engine, lacking: list[str]) -> None:
        cause = f"The {engine.backend} backend needs an update: it lacks {', '.join(lacking)}."
        super().__init__(cause, f"Run `{setup_command(engine.backend)}`.")
        self.engine = engine


class CardUnusable(NotSetUp):
    """The card has to be put right, or else a slower device chosen on purpose."""

    def __init__(self, obstacle: ImpastoError) -> None:
        super().__init__(obstacle.cause, f"{obstacle.remedy} {_CPU_INSTEAD}")


def choose_engine(backend: str | None, gpu: int | None, machine: Machine | None = None) -> Engine:
    """An environment that was set up, or this interpreter if it can train. None means the best."""
    machine = machine or Machine.detect()
    best, *others = machine.choices(backend, gpu)
    plan = machine.plans(best)[0]
    if backend is not None and plan.problems:
        raise Refused(plan.problems[0].cause, plan.problems[0].remedy)
    # Nobody wants to find out after a night that their card sat idle.
    if backend is None and gpu is None and (obstacle := machine.obstacle()):
        raise CardUnusable(obstacle)
    for choice in [best, *(other for other in others if other.card is not None)]:
        if engine := _engine_if_ready(machine, choice):
            return engine
    device = best.card.label if best.card else "CPU"
    remedy = f"Run `{setup_command(backend, gpu)}`."
    if backend is None and best.card is not None:
        remedy += f" {_CPU_INSTEAD}"
    raise NotSetUp(f"Impasto is not set up to train on the {device}.", remedy)


def engine_for(machine: Machine, choice: Choice, python: Path) -> Engine:
    if choice.gpu is not None and choice.card is not None:
        key, name = machine.device_key(choice.gpu), choice.card.label
    elif vendor := get_backend(choice.backend).vendor:
        # The user named a card that detection does not see.
        key, name = f"{vendor}-0", "GPU"
    else:
        key, name = "cpu", "CPU"
    return Engine(python, choice.backend, choice.gpu, key, name)


def whole_environment(choice: Choice) -> Environment | None:
    """The backend's environment, unless it is damaged or was built for another card."""
    environment = current_environment(choice.backend)
    if environment is None or not _has_python(environment):
        return None
    build = read_torch_build(environment.site_packages)
    if build is None or not build.drives(get_backend(choice.backend).torch_kind):
        return None
    return environment if not choice.card or choice.card.arch in environment.architectures else None


def setup_command(backend: str | None = None, gpu: int | None = None) -> str:
    options = {"--backend": backend, "--gpu": gpu}
    words = [f"{name} {value}" for name, value in options.items() if value is not None]
    return " ".join(["impasto setup", *words])


def _engine_if_ready(machine: Machine, choice: Choice) -> Engine | None:
    plan = machine.plans(choice)[0]
    if plan.problems or not all(download.installed for download in plan.downloads):
        return None
    if environment := whole_environment(choice):
        project = running_project()
        project.link_into(environment.site_packages)
        engine = engine_for(machine, choice, environment.python)
        if lacking := project.lacking_in(environment.site_packages):
            raise OutOfDate(engine, lacking)
        return engine
    if (python := own_python()) and _trains_here(plan):
        return engine_for(machine, choice, python)
    return None


def _has_python(environment: Environment) -> bool:
    """An environment only points to its Python, which may since have been uninstalled."""
    try:
        lines = (environment.folder / "pyvenv.cfg").read_text("utf-8", "replace").splitlines()
    except OSError:
        return False
    homes = [Path(line.partition("=")[2].strip()) for line in lines if line.startswith("home")]
    return environment.python.exists() and all(home.is_dir() for home in homes)


def _trains_here(plan: InstallPlan) -> bool:
    """Whether this interpreter has the `train` extra, with a torch for this backend."""
    spec = importlib.util.find_spec("torch")
    build = read_torch_build(Path(spec.origin).parents[1]) if spec and spec.origin else None
    if build is None or not build.drives(plan.torch_kind):
        return False
    # Libraries that stand in for torch's own fit one build alone.
    if plan.downloads and build.version != plan.torch_version:
        return False
    project = running_project()
    extra = set(project.requirements("train")) - set(project.requirements())
    installed = importlib.metadata.distributions
    return all(any(any(installed(name=name)) for name in names_of(wanted)) for wanted in extra)
