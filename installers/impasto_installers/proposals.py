"""The first half of the guided set-up: what could be installed, why, and at what cost."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from impasto_backends import prerequisites
from impasto_backends.base import Download, InstallPlan
from impasto_backends.registry import Choice, get_backend
from impasto_installers import wheel_folder
from impasto_installers.choices import Machine
from impasto_installers.engines import whole_environment
from impasto_installers.environments import Environment, current_environment, environments_folder
from impasto_installers.project import running_project
from impasto_system.errors import ImpastoError

# Rough figures: what is installed beside torch, and how much wheels grow when unpacked.
_OTHER_PACKAGES_MIB = 120
_GROWTH = 2.5
_SPARE_MIB = 500


@dataclass(frozen=True, kw_only=True)
class Proposal:
    choice: Choice
    plan: InstallPlan
    # Already there and up to date, so that only the self-test is left to do.
    installed: bool
    folder: Path
    free_mib: int
    # The folder that everything comes from, with no network.
    wheels: Path | None = None
    # What the system lacks for any build of torch.
    lacks: tuple[ImpastoError, ...] = ()

    @property
    def title(self) -> str:
        return get_backend(self.choice.backend).title

    @property
    def needs_consent(self) -> tuple[Download, ...]:
        """Third parties' files. Show the source and licence of each before asking."""
        if self.wheels:
            return ()
        return tuple(download for download in self.plan.downloads if not download.installed)

    @property
    def download_mib(self) -> int:
        return 0 if self.wheels else self._packed_mib

    @property
    def _packed_mib(self) -> int:
        packages = 0 if self.installed else self.plan.download_mib + _OTHER_PACKAGES_MIB
        return packages + sum(download.download_mib for download in self.needs_consent)

    @property
    def disk_mib(self) -> int:
        return int(self._packed_mib * _GROWTH) + (0 if self.installed else _SPARE_MIB)

    @property
    def problems(self) -> tuple[ImpastoError, ...]:
        """What has to be put right first."""
        # What is installed may have a Python that brings what is lacking. Its test will tell.
        problems = (*(() if self.installed else self.lacks), *self.plan.problems)
        if self.wheels and not self.installed and not problems:
            problems = wheel_folder.problems(self.wheels, self.plan)
        # Only when it surely cannot fit: the size on disk is an estimate.
        if self.free_mib >= self._packed_mib:
            return problems
        no_room = ImpastoError(
            f"This needs about {self.disk_mib} MiB in {self.folder}, and {self.free_mib} are free.",
            "Free some space, or set IMPASTO_HOME to a folder on another drive.",
        )
        return (*problems, no_room)


def propose(
    machine: Machine, backend: str | None = None, gpu: int | None = None, wheels: Path | None = None
) -> list[Proposal]:
    """The recommendation, then what to try next if it fails. Changes nothing."""
    wheels = wheel_folder.checked(wheels) if wheels else None
    folder = environments_folder()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free_mib = shutil.disk_usage(existing).free // 2**20
    best_card_of: dict[str, Choice] = {}
    # Who once settled for the CPU, and sets up again, has probably mended the card.
    for choice in sorted(machine.choices(backend, gpu), key=lambda choice: choice.backend == "cpu"):
        best_card_of.setdefault(choice.backend, choice)
    proposals = [
        Proposal(
            choice=choice,
            plan=plan,
            installed=installed_environment(choice, plan) is not None,
            folder=folder,
            free_mib=free_mib,
            wheels=wheels,
            lacks=tuple(prerequisites.runtime_problems(machine.host)),
        )
        for choice in best_card_of.values()
        for plan in _variant_in_use_first(choice.backend, machine.plans(choice))
    ]
    if wheels:
        # What the folder has comes first, but the CPU never before a card.
        proposals.sort(key=lambda each: (each.choice.backend == "cpu", bool(each.problems)))
    return proposals


def _variant_in_use_first(backend: str, plans: list[InstallPlan]) -> list[InstallPlan]:
    """It passed its test, where those before it may have failed theirs."""
    environment = current_environment(backend)
    return sorted(plans, key=lambda plan: environment is None or plan.index != environment.index)


def installed_environment(choice: Choice, plan: InstallPlan) -> Environment | None:
    """The backend's environment, if it has this variant of torch and all that Impasto needs."""
    environment = whole_environment(choice)
    if environment is None or environment.index != plan.index:
        return None
    return None if running_project().lacking_in(environment.site_packages) else environment
