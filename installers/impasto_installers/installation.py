"""The second half of the guided set-up: carries a proposal out. Prints nothing and asks nothing."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock
import psutil
from packaging.requirements import Requirement

from impasto_backends.base import InstallPlan
from impasto_backends.prerequisites import WindowsProblem
from impasto_backends.tables import save_preferences
from impasto_installers import downloads, environments, packages, pythons
from impasto_installers.choices import Machine
from impasto_installers.engines import Engine, engine_for, setup_command
from impasto_installers.environments import Environment
from impasto_installers.mirrors import Mirrors, read_mirrors
from impasto_installers.project import running_project
from impasto_installers.proposals import Proposal, installed_environment
from impasto_installers.uv import Log, Uv, find_uv
from impasto_system.bundle import bundle_folder
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import WriteFailed
from impasto_system.home import cache_folder
from impasto_system.progress import SILENT, Reporter

# Takes the Python, the backend and the GPU's number. Raises ImpastoError if they cannot train.
SelfTest = Callable[[Path, str, int | None, Reporter], object]


def log_file() -> Path:
    return environments.environments_folder() / "setup.log"


def engine_uv(log: Log, reporter: Reporter, mirrors: Mirrors) -> Uv:
    cache = None if os.environ.get("UV_CACHE_DIR") else cache_folder() / "uv"
    # Who has the bundle has no uv of their own, and should find all of ours in one place.
    fetched = pythons.pythons_folder() if bundle_folder() else None
    return Uv(find_uv(), log, reporter, cache, _bytes_received, mirrors, fetched)


@dataclass(frozen=True)
class Installer:
    """To cancel, raise from the reporter's `progress`, which is called several times a second."""

    machine: Machine
    self_test: SelfTest
    reporter: Reporter = SILENT
    # Gets each line that is written to `log_file`.
    log: Log = lambda _: None

    def install(
        self,
        proposal: Proposal,
        *,
        consent: bool = False,
        own_copy: Path | None = None,
        afresh: bool = False,
    ) -> Engine:
        """Install, update or repair. Whatever goes wrong, what worked before still works.

        `consent` is for the proposal's `needs_consent`, and `own_copy` a folder to use in its
        place. `afresh` downloads and builds everything again.
        """
        for problem in proposal.problems:
            raise Refused(problem.cause, problem.remedy)
        if proposal.needs_consent and not consent and own_copy is None:
            download = proposal.needs_consent[0]
            raise Refused(
                f"{download.name} ({download.source}, licence: {download.licence}) is needed, "
                "and is downloaded only if you agree.",
                f"To agree, run `{setup_command(proposal.choice.backend)} --yes`. "
                "Or name a copy that you have with `--zluda FOLDER`.",
            )
        try:
            with self._one_at_a_time(), self._logging(proposal) as log:
                # The self-test runs in another process, which reads them from the file.
                save_preferences(self.machine.host)
                self._add_downloads(proposal, own_copy)
                environment = None if afresh else self._still_good(proposal, log)
                try:
                    environment = environment or self._rebuild(proposal, log, afresh)
                finally:
                    environments.remove_leftovers(proposal.plan.backend)
        except OSError as error:
            raise WriteFailed(proposal.folder, error) from error
        return engine_for(self.machine, proposal.choice, environment.python)

    def _add_downloads(self, proposal: Proposal, own_copy: Path | None) -> None:
        for download in proposal.plan.downloads:
            if own_copy is not None:
                download.install(own_copy, download.folder)
            elif proposal.wheels and not download.installed:
                downloads.take_from(proposal.wheels, download)
            elif not download.installed:
                downloads.fetch(download, read_mirrors(), self.reporter)

    def _still_good(self, proposal: Proposal, log: Log) -> Environment | None:
        # Looked at anew: another set-up may have finished while this one waited.
        environment = installed_environment(proposal.choice, proposal.plan)
        if environment is None:
            return None
        running_project().link_into(environment.site_packages)
        try:
            self._test(environment, proposal)
        except WindowsProblem:
            # The same gigabytes again would fail alike.
            raise
        except ImpastoError as error:
            log(str(error))
            self.reporter.notice(f"What is installed failed its test. {error.cause}")
            return None
        return environment

    def _rebuild(self, proposal: Proposal, log: Log, afresh: bool) -> Environment:
        plan, project = proposal.plan, running_project()
        mirrors = Mirrors.only(proposal.wheels) if proposal.wheels else read_mirrors()
        uv = engine_uv(log, self.reporter, mirrors)
        if afresh and uv.cache:
            # Environments share their files with the cache, and so share their damage.
            shutil.rmtree(uv.cache, ignore_errors=True)
        served = self._cards_served(proposal)
        folder = environments.new_folder(plan.backend)
        environment = Environment(plan.backend, folder, tuple(served), plan.index)
        environments.remove_leftovers(plan.backend)
        pythons.create_environment(uv, folder, plan)
        packages.install_torch(uv, folder, list(served.values()), project)
        packages.install_for_engine(uv, folder, plan, project)
        packages.check_torch(folder, plan)
        project.link_into(environment.site_packages)
        self._test(environment, proposal)
        environment.switch_in()
        return environment

    def _cards_served(self, proposal: Proposal) -> dict[str | None, InstallPlan]:
        """By architecture, the plans of all the cards that can share this build of torch."""
        choice, plan = proposal.choice, proposal.plan
        served = {choice.card.arch if choice.card else None: plan}
        if proposal.wheels and Requirement(plan.requirement).extras:
            return served  # A folder is filled with the kernels of one architecture.
        for other in self.machine.choices(None, None):
            if other.backend == choice.backend and other.card and not other.card.integrated:
                for own in self.machine.plans(other):
                    if (own.torch_version, own.index) == (plan.torch_version, plan.index):
                        served.setdefault(other.card.arch, own)
        return served

    def _test(self, environment: Environment, proposal: Proposal) -> None:
        self.self_test(environment.python, environment.backend, proposal.choice.gpu, self.reporter)

    @contextlib.contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        environments.environments_folder().mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(environments.lock_file())
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.25)
            except filelock.Timeout:
                self.reporter.progress("Waiting for another set-up to finish")
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def _logging(self, proposal: Proposal) -> Iterator[Log]:
        with log_file().open("a", buffering=1, encoding="utf-8", errors="replace") as file:

            def log(line: str) -> None:
                print(line, file=file)
                self.log(line)

            log(f"== {proposal.title}: {proposal.plan.requirement}")
            try:
                yield log
            except ImpastoError as error:
                log(str(error))
                raise


def _bytes_received() -> int:
    """On the busiest interface, since a tunnel's traffic is counted on two."""
    with contextlib.suppress(OSError):
        return max((nic.bytes_recv for nic in psutil.net_io_counters(True).values()), default=0)
    return 0
