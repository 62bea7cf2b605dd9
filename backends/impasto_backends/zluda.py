"""AMD's cards on Windows, running a CUDA build of torch through ZLUDA."""

from dataclasses import replace
from pathlib import Path

from impasto_backends import amd, zluda_libraries
from impasto_backends.base import Backend, Download, Fit, InstallPlan, Offer, no_gpu_problem
from impasto_backends.gpu import Gpu
from impasto_backends.hip_sdk import HipSdk, find_hip_sdk, has_kernels_for
from impasto_backends.host import Host
from impasto_backends.policy import Policy
from impasto_backends.tables import load_tables
from impasto_system.errors import ImpastoError

_NOTES = (
    "The first start compiles for the card, which takes 10 to 15 minutes or more. "
    "A new driver, SDK or card makes it compile again.",
    "Captioning uses the CPU, since onnxruntime does not run on ZLUDA.",
)
_UNLIKELY = (
    "This will probably fail: ZLUDA is known to work on cards this old only with PyTorch 2.3 or "
    "earlier, which Impasto cannot use, and it may need a driver from before Adrenalin 25.5.1."
)


class ZludaBackend(Backend):
    name = "zluda"
    title = "ZLUDA"
    vendor = "amd"
    torch_kind = "cuda"

    def detect(self, host: Host, gpu: Gpu) -> Offer | None:
        row = load_tables(host).architecture(gpu.arch, gpu.device_id)
        if host.system != "windows" or row.linux_only or not row.zluda:
            return None
        return Offer(
            Fit.TRANSLATED,
            f"The {gpu.label} can run NVIDIA's code through ZLUDA, which is the way when ROCm "
            "does not work on it. It needs AMD's HIP SDK, and its first start is slow.",
        )

    def advice(self, host: Host, gpu: Gpu) -> list[ImpastoError]:
        return list(self.install_plan(host, gpu).problems) if self.detect(host, gpu) else []

    def install_plan(self, host: Host, gpu: Gpu | None) -> InstallPlan:
        plan = replace(self.plan_for_wheel(host, "zluda"), notes=_NOTES)
        problems = []
        try:
            sdk = _sdk_for(host, gpu)
        except ImpastoError as error:
            problems.append(error)
        else:
            notes = (*_sdk_notes(host, sdk, gpu), *_NOTES)
            plan = replace(plan, hip_sdk=sdk, downloads=(_download(host, sdk),), notes=notes)
            problems += _driver_problems(host, sdk)
        if gpu and not load_tables(host).architecture(gpu.arch, gpu.device_id).zluda:
            plan = replace(plan, notes=(_UNLIKELY, *plan.notes))
        if host.system != "windows":
            cause = "Impasto runs ZLUDA on Windows only."
            problems.append(ImpastoError(cause, "On Linux, run `impasto setup --backend rocm`."))
        elif gpu is None and load_tables(host).preferences.arch is None:
            problems.append(no_gpu_problem("AMD card"))
        return replace(plan, problems=tuple(problems))

    def visibility_variables(self, host: Host) -> tuple[str, ...]:
        return ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

    def hip_libraries(self, host: Host, gpu: Gpu | None) -> list[Path]:
        try:
            runtime = zluda_libraries.find_runtime(host, _sdk_for(host, gpu))
        except ImpastoError:
            return []  # `preload` says what is wrong with the SDK.
        return [runtime] if runtime else []

    def environment(self, host: Host, gpu: Gpu | None) -> dict[str, str]:
        variables = {
            # ZLUDA has no cuBLASLt.
            "DISABLE_ADDMM_CUDA_LT": "1",
            # Prints a line while compiling, which is how we tell that from a hang.
            "ZLUDA_COMGR_LOG_LEVEL": "1",
        }
        if torch := host.torch_folder():
            original = torch / "lib" / zluda_libraries.CUDA_NAMES["nvrtc.dll"]
            variables["ZLUDA_NVRTC_LIB"] = str(original)
        return variables

    def preload(self, host: Host, gpu: Gpu | None) -> None:
        sdk = _sdk_for(host, gpu)
        zluda_libraries.preload(host, _folder_for(host, sdk), sdk)

    def policy(self, host: Host, gpu: Gpu | None) -> Policy:
        return Policy(
            device="cuda",
            dtypes=amd.dtypes_for(gpu),
            attention=("math",),
            cudnn=False,
            graphs=False,
            compile=False,
            compiles_on_first_use=True,
        )


def _sdk_for(host: Host, gpu: Gpu | None) -> HipSdk:
    tables = load_tables(host)
    arch = gpu.arch if gpu else tables.preferences.arch
    return find_hip_sdk(host, tables.preferences.hip_sdk, tables.architecture(arch).hip_sdk)


def _driver_problems(host: Host, sdk: HipSdk) -> list[ImpastoError]:
    if not host.exists(host.system_folder()) or zluda_libraries.find_runtime(host, sdk):
        return []
    return [
        ImpastoError(
            f"HIP SDK {sdk.version} needs {sdk.runtime_name}, which the AMD driver here lacks.",
            "Install a current AMD Adrenalin driver, or the one that comes with the HIP SDK.",
        )
    ]


def _folder_for(host: Host, sdk: HipSdk) -> Path:
    return host.data_folder() / "zluda" / f"{load_tables(host).zluda.version}-rocm{sdk.release[0]}"


def _download(host: Host, sdk: HipSdk) -> Download:
    release = load_tables(host).zluda
    build = release.builds[str(sdk.release[0])]
    folder = _folder_for(host, sdk)
    return Download(
        name=f"ZLUDA {release.version}",
        url=build.url,
        source=release.source,
        licence=release.licence,
        sha256=build.sha256,
        download_mib=release.download_mib,
        folder=folder,
        installed=zluda_libraries.is_installed(host, folder),
        install=zluda_libraries.install,
    )


def _sdk_notes(host: Host, sdk: HipSdk, gpu: Gpu | None) -> list[str]:
    notes = []
    if sdk.hiprtc is None:
        notes.append(f"{sdk.bin} has no hiprtc library. ZLUDA usually works without it.")
    if gpu is not None and gpu.arch is not None and not has_kernels_for(host, sdk, gpu.arch):
        notes.append(
            f"HIP SDK {sdk.version} has no rocBLAS kernels for {gpu.arch}, and ZLUDA will fail "
            f"without them. The community builds them; they go in {sdk.bin / 'rocblas' / 'library'}"
            ". Impasto does not download them."
        )
    return notes
