"""The observed window on a made-up Radeon under Windows, whose first installation fails."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

from impasto.machine import guided_setup
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_installers.engines import engine_for
from impasto_installers.installation import propose
from impasto_installers.machine import Machine
from impasto_system.errors import ImpastoError
from impasto_system.home import data_folder
from tests.support.window import observed


def survey(_=None, wheels=None):
    sdk = data_folder() / "sdk"
    (sdk / "bin").mkdir(parents=True, exist_ok=True)
    for name in ("rocblas.dll", "hiprtc0602.dll", "amdhip64_6.dll"):
        (sdk / "bin" / name).touch()
    host = Host()
    host.system, host.environ = "windows", {"HIP_PATH": str(sdk)}
    if (data_folder() / "System32").exists():
        host.environ["SYSTEMROOT"] = str(data_folder())
    card = Gpu(vendor="amd", name="AMD Radeon RX 6800", arch="gfx1030", memory_mib=16384)
    machine = Machine(host, (card,))
    proposals = propose(machine, wheels=wheels)
    first = [] if wheels else propose(machine, "zluda")
    return guided_setup.GuidedSetup(machine, first + proposals), None


def install(setup, proposal, reporter, log, *, consent, afresh):
    attempts = data_folder() / "attempts"
    is_first = not attempts.exists()
    with attempts.open("a") as file:
        print("consent" if consent else "none", file=file)
    reporter.progress("Installing", 1, 2)
    log("fetching torch")
    while (data_folder() / "hold").exists():
        time.sleep(0.05)
    if is_first:
        raise ImpastoError("The mirror did not answer.", "Try again.")
    return engine_for(setup.machine, proposal.choice, Path(sys.executable))


if __name__ == "__main__":
    guided_setup.survey, guided_setup.GuidedSetup.install = survey, install
    observed.main()
