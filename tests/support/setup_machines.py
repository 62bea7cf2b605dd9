"""Machines to set up, and what the tests do to them."""

import subprocess
import zipfile

from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_backends.zluda import CUDA_NAMES, DRIVER_LIBRARIES
from impasto_installers.installation import Installer, propose
from impasto_installers.machine import Machine
from impasto_system.errors import ImpastoError

RTX_4090 = Gpu(
    vendor="nvidia", name="RTX 4090", arch="sm_89", driver="590.1", ordinal=0, uuid="GPU-4090"
)
GTX_1080 = Gpu(vendor="nvidia", name="GTX 1080", arch="sm_61", driver="590.1", ordinal=1)
RX_7900 = Gpu(vendor="amd", name="RX 7900", arch="gfx1100", pci_address="0000:03:00.0")
RX_6800 = Gpu(vendor="amd", name="RX 6800", arch="gfx1030")


def machine(*gpus, system="linux", **environ):
    host = Host()
    host.system, host.environ = system, environ
    return Machine(host, gpus)


def amd_on_windows(folder):
    (folder / "sdk/bin").mkdir(parents=True)
    for name in ("rocblas.dll", "hiprtc0602.dll"):
        (folder / "sdk/bin" / name).touch()
    return machine(RX_7900, system="windows", HIP_PATH=str(folder / "sdk"))


def write_zluda(file, *more):
    with zipfile.ZipFile(file, "w") as archive:
        for name in (*DRIVER_LIBRARIES, *CUDA_NAMES, *more):
            archive.writestr(f"zluda/{name}", name)


def passes(*_):
    pass


def fails(*_):
    raise ImpastoError("The numbers are wrong.", "Update the driver.")


def set_up(machine, backend=None, gpu=None, *, self_test=passes, wheels=None, **options):
    proposal = propose(machine, backend, gpu, wheels)[0]
    return Installer(machine, self_test).install(proposal, **options)


def ask(engine, code):
    return subprocess.check_output([engine.python, "-I", "-c", code], text=True).strip()


def torch_of(engine):
    return ask(engine, "import torch.version; print(torch.version.__version__)")
