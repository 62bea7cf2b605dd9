"""Run by `start.sh test` inside .venv-dev, to give that environment torch and the tests' tools."""

import sys
from pathlib import Path

from impasto_installers import packages
from impasto_installers.choices import Machine
from impasto_installers.project import Project, running_project
from impasto_installers.torch_build import read_torch_build
from impasto_installers.uv import Uv, UvFailed, find_uv, say_downloads, site_packages
from impasto_system.errors import ImpastoError


def main() -> None:
    environment, project = Path(sys.prefix), running_project()
    uv = Uv(find_uv(), log=say_downloads)
    if read_torch_build(site_packages(environment) or environment) is None:
        _install_best_torch(uv, environment, project)
    packages.install_around_torch(uv, environment, project.requirements("train", "dev"))


def _install_best_torch(uv: Uv, environment: Path, project: Project) -> None:
    """The card's build if it can be had, so that the tests that need a GPU run too."""
    machine = Machine.detect()
    best = machine.plans(machine.choices(None, None)[0])[0]
    if best.torch_kind != "cpu" and not best.problems and not best.downloads:
        try:
            return packages.install_torch(uv, environment, [best], project)
        except UvFailed as failure:
            print(f"{failure.cause}\nThe tests will run on the CPU.", file=sys.stderr)
    cpu = machine.plans(machine.choices("cpu", None)[0])[0]
    return packages.install_torch(uv, environment, [cpu], project)


if __name__ == "__main__":
    try:
        main()
    except ImpastoError as error:
        sys.exit(str(error))
