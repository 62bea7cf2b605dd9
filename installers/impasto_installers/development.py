"""Installs torch and the test tools into .venv-dev. `start.sh test` runs this inside it."""

import sys
from pathlib import Path

from impasto_installers import packages
from impasto_installers.environments import read_torch_build
from impasto_installers.machine import Machine
from impasto_installers.project import running_project
from impasto_installers.uv import Uv, UvFailed, find_uv, say_downloads, site_packages
from impasto_system.errors import ImpastoError


def main() -> None:
    environment = Path(sys.prefix)
    uv = Uv(find_uv(), log=say_downloads)
    if read_torch_build(site_packages(environment)) is None:
        _install_best_torch(uv, environment)
    packages.install_around_torch(uv, environment, running_project().requirements("train", "dev"))


def _install_best_torch(uv: Uv, environment: Path) -> None:
    """Install the GPU build of torch if available, so that the GPU tests run too."""
    machine = Machine.detect()
    best = machine.plans(machine.choices(None, None)[0])[0]
    if best.torch_kind != "cpu" and not best.problems and not best.downloads:
        try:
            return packages.install_torch(uv, environment, [best])
        except UvFailed as failure:
            print(f"{failure.cause}\nThe tests will run on the CPU.", file=sys.stderr)
    cpu = machine.plans(machine.choices("cpu", None)[0])[0]
    return packages.install_torch(uv, environment, [cpu])


if __name__ == "__main__":
    try:
        main()
    except ImpastoError as error:
        sys.exit(str(error))
