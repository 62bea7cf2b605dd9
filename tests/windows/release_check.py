"""The life of a release on one machine, in order. installers/windows/check.sh runs it.

Its name keeps it out of the ordinary tests, since it builds for minutes.
"""

import hashlib
import json
import re
import shutil
import struct
import subprocess
import tarfile
import zipfile
from pathlib import PureWindowsPath

import psutil
import pytest
from PIL import Image
from safetensors.numpy import load_file

from impasto import __version__
from impasto.dataset.synthetic import paint_sunsets
from impasto.models.hub.pinned import fetch_judge_model
from impasto.settings.schema import JudgeSettings
from impasto_backends.host import Host
from impasto_backends.tables import load_tables
from impasto_installers.lock import unmet_pins
from impasto_system.bundle import HELPER_OPTION
from impasto_system.progress import SILENT
from installers.windows import build
from installers.windows.toolchain import PYTHON, ROOT, fetch_wheels
from installers.windows.wine import build_dll, new_prefix
from tests.support.fake_wheels import serving
from tests.support.hub import (
    NAME,
    WEIGHTS,
    hub,  # noqa: F401
)
from tests.support.pictures import contents, encoded, put
from tests.support.waiting import wait_for
from tests.support.window.driver import virtual_screen
from tests.support.wine import PYPROJECT, Wine
from tests.support.wine_screen import Screen

USER = "Zoë 画"
PROGRAM = PureWindowsPath("C:/users", USER, "AppData/Local/Programs/Impasto")
DATA = PureWindowsPath("C:/users", USER, "AppData/Local/Impasto")
ART = PureWindowsPath("C:/My Art (2) é 画")
RUN = ART / "my run"
PORTABLE = ART / "unpacked/Impasto"
APPS_ENTRY = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Uninstall\Impasto"
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF")
MAGENTA = (250, 0, 250)
NO_NETWORK = {"UV_OFFLINE": "1", "HF_HUB_OFFLINE": "1"}
NO_STREAMS = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
# Every Windows 10 has these. Wine has more, and so would hide one that the bundle lacks.
SYSTEM_DLLS = """
    advapi32 bcrypt bcryptprimitives cfgmgr32 comctl32 comdlg32 crypt32 gdi32 imm32 iphlpapi
    kernel32 msvcrt netapi32 ntdll ole32 oleaut32 pdh powrprof propsys psapi rpcrt4 secur32 shell32
    user32 userenv version ws2_32
"""

# In the engine's environment: notes what each of its processes inherited, and what it loaded.
_WITNESS = r"""
import atexit, ctypes, json, os, sys
from ctypes import wintypes

def note(when):
    text, modules = ctypes.create_unicode_buffer(1000), (wintypes.HMODULE * 1000)()
    system = ctypes.WinDLL("kernel32")
    seen = {"command": sys.orig_argv, "variables": dict(os.environ), "folder": os.getcwd()}
    size = ctypes.byref(wintypes.DWORD())
    system.K32EnumProcessModules(wintypes.HANDLE(-1), modules, ctypes.sizeof(modules), size)
    for module in filter(None, modules):
        system.GetModuleFileNameW(wintypes.HMODULE(module), text, 1000)
        seen.setdefault("loaded", []).append(text.value)
    with open(f"C:/witness/{os.urandom(4).hex()}.{when}", "w") as file:
        json.dump(seen, file)

note("start")
atexit.register(note, "end")
flush_and_leave = os._exit
os._exit = lambda status: (note("end"), flush_and_leave(status))
"""
# In place, so that its status comes back. Wine would put quotes around `_?=`, which NSIS refuses.
_UNINSTALL_IN_PLACE = rb"""
set FOLDER=%LOCALAPPDATA%\Programs\Impasto
"%FOLDER%\uninstall-impasto.exe" /S _?=%FOLDER%
exit /b %errorlevel%
"""
# Stands in for AMD's driver, and names its one card after the DLL folder of whoever loaded it.
_DRIVER = """
#include <windows.h>
#define API __declspec(dllexport) int
API hipInit() { return 0; }
API hipDeviceTotalMem() { return 0; }
API hipGetDeviceProperties() { return 0; }
API hipGetDeviceCount(int *count) { *count = 1; return 0; }
API hipDeviceGetName(char *name) {
    char folder[200] = "";
    GetDllDirectoryA(sizeof folder, folder);
    return !lstrcatA(lstrcatA(lstrcpyA(name, "DLL folder ["), folder), "]");
}
"""


class Machine(Wine):
    @property
    def screen(self):
        return Screen(self.variables)

    def path(self, path):
        return self.drive_c.joinpath(*PureWindowsPath(path).parts[1:])

    def impasto(self, *arguments, **options):
        result = self.run(PROGRAM / "impasto-cli.exe", *arguments, "--json", timeout=900, **options)
        return json.loads(result.stdout)

    def detach(self, *arguments):
        """Wine hands its own stderr down to the engine, so a pipe would stay open."""
        command = ["wine", PROGRAM / "impasto-cli.exe", *map(str, arguments), "--detach", "--json"]
        streams = {"input": b"", "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        result = subprocess.run(command, env=self.variables, cwd=self.drive_c, **streams)
        assert result.returncode == 0, result.stdout

    def install(self, installer=r"C:\setup.exe", *options, status=0):
        self.run(installer, "/S", *options, status=status)

    def apps_entry(self, status=0):
        listing = self.run("reg", "query", APPS_ENTRY, status=status).stdout
        return dict(re.findall(r"(\w+) +REG_\w+ +(.*)", listing))

    def shortcuts(self):
        return list(self.drive_c.glob(f"users/{USER}/**/Start Menu/Programs/Impasto.lnk"))

    def launch(self, program=PROGRAM / "Impasto.exe", **variables):
        """As by a double click: in its own folder, and with no standard output."""
        command = ["wine", "start", "/wait", program]
        folder, variables = self.path(program.parent), self.variables | variables
        process = subprocess.Popen(command, env=variables, cwd=folder, **NO_STREAMS)

        def is_shown():
            # For a shortcut, `start` does not wait.
            assert program.suffix == ".lnk" or process.poll() is None
            return self.screen.window("^Impasto$")

        wait_for(is_shown, pause=0.5)
        return process

    def close(self, process):
        self.run("taskkill", "/im", "Impasto.exe")  # Without /f it asks, as the close button does.
        return process.wait(120)

    def is_running(self, program):
        commands = (each.info["cmdline"] for each in psutil.process_iter(["cmdline"]))
        return any(command and command[0].strip() == str(program) for command in commands)

    def events(self, run):
        file = self.path(run) / "events.jsonl"
        lines = file.read_text("utf-8").split("\n")[:-1] if file.exists() else []
        events = [json.loads(line) for line in lines]
        assert not [event for event in events if event.get("outcome") == "failed"]
        return events

    def watch_engines(self, data):
        [packages] = self.path(data).glob("environments/cpu-*/Lib/site-packages")
        assert unmet_pins(packages) == []
        (packages / "sitecustomize.py").write_text(_WITNESS)
        (self.drive_c / "witness").mkdir(exist_ok=True)

    def installed_files(self):
        return files_in(self.path(PROGRAM)) - {"uninstall-impasto.exe"}


def files_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def has_learned(lora):
    """These begin at zero."""
    ups = (value for name, value in load_file(lora).items() if re.search("lora_(up|B)", name))
    return any(tensor.any() for tensor in ups)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("wine")
    with virtual_screen() as display, new_prefix(prefix, display, USER) as variables:
        yield Machine(prefix / "drive_c", variables | NO_NETWORK)


@pytest.fixture(scope="module", autouse=True)
def release(machine, tmp_path_factory):
    work = tmp_path_factory.mktemp("build")
    built = build.build(work, ROOT / "dist", machine.variables)
    shutil.copy(built.installer, machine.drive_c / "setup.exe")
    # The build's Python and packages are on Z:, which is the rest of this machine.
    (machine.drive_c.parent / "dosdevices/z:").unlink()
    yield built
    shutil.rmtree(work)


@pytest.fixture(scope="module")
def other_version(machine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    for name in ("Impasto.exe", "_internal/stale $name.dll", "_internal/stale/file.pyd"):
        put(folder / name, b"of another version")
    build.make_installer(folder, "0.0.1", machine.drive_c / "other.exe")
    return r"C:\other.exe"


@pytest.fixture
def stick(machine):
    """A folder with all that the CPU backend needs. Its name is one that xdotool can type."""
    project = PYPROJECT["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["train"]]
    wanted.append(f"torch=={load_tables(Host()).wheels['cpu'].torch}")
    folder = shutil.copytree(fetch_wheels("engine", *wanted), machine.drive_c / "my stick")
    shutil.copytree(PYTHON, folder / "python", ignore=shutil.ignore_patterns("*.pdb", "pip"))
    yield PureWindowsPath("C:/my stick")
    shutil.rmtree(folder)


def test_what_was_built(release, capsys):
    with capsys.disabled():
        print({name: f"{size / 1e6:.1f} MB" for name, size in release.sizes().items()})
    files = files_in(release.folder)
    assert not [name for name in files if re.search(r"/(torch|av|onnxruntime|engine)\b", name)]
    zipped = {name for name in zipfile.ZipFile(release.portable).namelist() if name[-1] != "/"}
    assert zipped == {f"Impasto/{name}" for name in files}

    icon = (ROOT / "resources/impasto_resources/icon.ico").read_bytes()
    for name, subsystem in (("Impasto.exe", 2), ("impasto-cli.exe", 3)):
        program = (release.folder / name).read_bytes()
        [header] = struct.unpack_from("<I", program, 0x3C)
        assert program[header + 92] == subsystem  # 2 has no console.
        assert f"ProductVersion\0{__version__}".encode("utf-16-le") in program
        assert icon[-200:] in program
        assert b'level="asInvoker"' in program
        assert b">true</longPathAware>" in program

    notices = (release.folder / build.NOTICES).read_text("utf-8")
    listed = {line.partition(" ")[0] for line in notices.partition("=" * 79)[0].splitlines()}
    assert {"python", "tk", "openssl", "uv", "pi-heif", "pyinstaller"} <= listed
    assert "GNU LESSER GENERAL PUBLIC LICENSE" in notices


def test_every_dll_that_is_needed_is_bundled_or_part_of_windows(release):
    programs = [f for f in release.folder.rglob("*") if f.suffix in (".dll", ".exe", ".pyd")]
    listing = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", *programs]).lower()
    needed = {name.decode() for name in re.findall(rb"dll name: (\S+)\.dll", listing)}
    assert "python312" in needed
    needed -= {file.stem.lower() for file in programs} | set(SYSTEM_DLLS.split())
    assert [name for name in needed if not name.startswith("api-ms-win-")] == []


def test_another_programs_folder_is_refused(machine):
    theirs = put(machine.path("C:/theirs/LICENSE.txt"), b"theirs")
    machine.install(r"C:\setup.exe", r"/D=C:\theirs", status=2)
    assert contents(theirs.parent) == {theirs: b"theirs"}


@pytest.mark.slow
def test_the_installers_pages_let_the_user_choose_again(machine):
    screen, folder = machine.screen, PureWindowsPath("C:/mine")
    command = ["wine", r"C:\setup.exe", r"/D=C:\theirs"]
    process = subprocess.Popen(command, env=machine.variables, **NO_STREAMS)

    def windows():
        return screen.window("^Impasto Setup").split()

    def accept(window, name):
        screen.xdotool("sleep", 3, "mousemove", "--window", window, 60, 20, "click", 1)
        screen.screenshot(name)
        screen.xdotool("key", "Return")

    [page] = wait_for(windows, pause=0.5)
    accept(page, "installer-folder")
    [refusal] = wait_for(lambda: set(windows()) - {page}, pause=0.5)
    accept(refusal, "installer-refusal")
    wait_for(lambda: windows() == [page], pause=0.5)
    screen.xdotool("sleep", 1, "mousemove", "--window", page, 300, 220, "click", 1)
    screen.enter(folder)
    wait_for(machine.shortcuts, pause=1)
    accept(page, "installer-finish")
    assert process.wait(120) == 0
    screen.wait_for_main_button("installer-started")
    assert machine.is_running(folder / "Impasto.exe")
    machine.close(process)
    wait_for(lambda: not machine.is_running(folder / "Impasto.exe"), pause=1)
    machine.run(folder / "uninstall-impasto.exe", "/S")
    wait_for(lambda: not machine.path(folder).exists())


@pytest.mark.slow
def test_the_first_start_from_the_start_menu(machine):
    # Wine's shortcuts lose letters that its code page lacks, so this is a folder without one.
    folder = PureWindowsPath("C:/Zoë")
    machine.install(r"C:\setup.exe", f"/D={folder}")
    [shortcut] = machine.shortcuts()
    process = machine.launch(PureWindowsPath("C:/", shortcut.relative_to(machine.drive_c)))
    machine.screen.wait_for_main_button("first-start")
    assert machine.is_running(folder / "Impasto.exe")
    machine.close(process)
    wait_for(lambda: not machine.is_running(folder / "Impasto.exe"), pause=1)
    machine.run(folder / "uninstall-impasto.exe", "/S")
    wait_for(lambda: not machine.path(folder).exists())


def test_install(machine, release):
    machine.install()
    assert machine.installed_files() == files_in(release.folder)
    assert len(machine.shortcuts()) == 1
    assert machine.apps_entry()["DisplayVersion"] == __version__


def test_commands_have_their_libraries_and_data(machine):
    for kind in FORMATS:
        picture = Image.new("RGB", (600, 600 + 8 * FORMATS.index(kind)), MAGENTA)
        put(machine.path(ART) / f"mixed/{kind}.{kind.lower()}", encoded(picture, kind))
    caption = "Рыжая кошка спит на подоконнике, за окном идёт снег, масляная живопись"
    put(machine.path(ART) / "mixed/PNG.txt", caption.encode("cp1251"))
    items = machine.impasto("scan", ART / "mixed")["items"]
    assert [item["width"] for item in items if item["usable"]] == [600] * len(FORMATS)
    assert caption in [item["caption"] for item in items]

    assert machine.impasto("plan", "--model", "sdxl", "--vram", 8)["fits"]
    assert machine.impasto("doctor")["recommended"]["backend"] == "cpu"
    # This one loads every command.
    assert "train" in machine.run(PROGRAM / "impasto-cli.exe", "--help").stdout
    assert "impasto-cli.exe" in machine.run(PROGRAM / "impasto-cli.exe", "status").stdout


@pytest.mark.parametrize("family", ["sdxl", "flux1"])
def test_tokens_are_counted(machine, family):
    counted = machine.impasto("captions", ART / "mixed", "tokens", "--family", family)
    assert counted["items"][0]["tokens"] > 10


def test_the_bundle_has_no_dll_folder_to_hand_down(machine):
    """Windows gives a process's DLL folder to its children. Wine does not, so ask in the parent."""
    build_dll(machine.drive_c / "driver.dll", _DRIVER)
    helper = (PROGRAM / "impasto-cli.exe", HELPER_OPTION, "hip_query", r"C:\driver.dll")
    assert "Name: DLL folder []" in machine.run(*helper).stdout


def test_a_model_downloads(machine, hub):
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    machine.impasto("models", "fetch", "owner/model", HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="0")
    [weights] = machine.drive_c.glob(f"users/{USER}/.cache/**/{NAME}")
    assert weights.read_bytes() == WEIGHTS


def test_the_window_opens_and_holds_off_the_installers(machine, release):
    draft = {"folders": [{"path": str(ART / "mixed")}]}
    preferences = {"format": 1, "welcomed": True, "theme": "dark", "draft": draft}
    put(machine.path(DATA) / "preferences.json", json.dumps(preferences).encode())
    process = machine.launch()

    def shows_pictures():
        """Another process reads them, so this is also the test of multiprocessing."""
        assert not (log := machine.path(DATA) / "window.log").exists(), log.read_text()
        return machine.screen.pixels_of(MAGENTA, "window").sum() > 20_000

    wait_for(shows_pictures, pause=1)
    machine.install(status=2)
    put(machine.drive_c / "uninstall.bat", _UNINSTALL_IN_PLACE)
    machine.run("cmd", "/c", r"C:\uninstall.bat", status=2)
    assert machine.installed_files() == files_in(release.folder)
    assert machine.close(process) == 0
    assert not (machine.path(DATA) / "window.log").exists()


def test_a_fault_before_the_window_is_shown(machine):
    tcl = machine.path(PROGRAM) / "_internal/_tcl_data"
    hidden = tcl.rename(machine.drive_c / "hidden")
    process = machine.launch()
    # It can only be the message box, since Tk cannot start.
    wait_for(lambda: machine.screen.screenshot("fault").std() > 10, pause=1)
    assert machine.close(process) == 1
    hidden.rename(tcl)


@pytest.mark.slow
def test_set_up_from_a_folder(machine, stick):
    moved = machine.path(stick).rename(machine.path(ART) / "wheels")
    machine.impasto("setup", "--backend", "cpu", "--yes", "--wheels", ART / "wheels")
    moved.rename(machine.path(stick))
    machine.watch_engines(DATA)


@pytest.mark.slow
def test_train_pause_resume_and_export(machine, tiny_model):
    paint_sunsets(machine.path(ART) / "mës pictures", 8, ((64, 64),))
    shutil.copytree(tiny_model("sd15"), machine.path(ART) / "tiny mödel")
    options = ["--model", ART / "tiny mödel", "--data", ART / "mës pictures", "--out", RUN]
    options += ["--set", "data.resolution=64", "--set", "sample.steps=1"]
    machine.detach("train", *options, "--steps", 1000)

    def steps_done():
        return [event["step"] for event in machine.events(RUN) if event["type"] == "step"]

    wait_for(lambda: len(steps_done()) >= 3, pause=0.5)
    paused = machine.impasto("pause", RUN)
    assert (paused["status"], paused["saved_step"]) == ("paused", steps_done()[-1])

    last = paused["saved_step"] + 3
    finished = machine.impasto("train", "--out", RUN, "--resume", "--steps", last)
    assert finished["status"] == "finished"
    assert steps_done() == list(range(1, last + 1))

    machine.impasto("export", RUN, "--out", ART / "löra.safetensors")
    assert has_learned(machine.path(ART) / "löra.safetensors")


def set_up_in_the_window(machine, home, name):
    """From the offer to "Ready to train"."""
    machine.screen.press_main_button(f"{name}-offer")
    wait_for(lambda: not machine.screen.main_button(f"{name}-setting-up"), pause=0.5)
    machine.screen.wait_for_main_button(f"{name}-ready")
    folder = machine.path(home) / "environments"
    assert (folder / "default.json").exists(), (folder / "setup.log").read_text("utf-8")
    machine.watch_engines(home)


def see_it_through(machine, process, home, run, name):
    """From a run's start to its export, with the window's own buttons."""

    def has_finished():
        assert not (log := machine.path(home) / "window.log").exists(), log.read_text("utf-8")
        machine.screen.screenshot(f"{name}-training")
        return any(event.get("outcome") == "finished" for event in machine.events(home / run))

    wait_for(has_finished, pause=3, limit=1200)
    machine.screen.press_main_button(f"{name}-finished")
    machine.screen.press_main_button(f"{name}-export", nth=1)
    exported = PureWindowsPath(f"C:/from the {name}.safetensors")
    machine.screen.answer_dialog("^Save the LoRA", exported)
    wait_for(machine.path(exported).exists)
    assert has_learned(machine.path(exported))
    machine.screen.wait_for_main_button(f"{name}-exported")
    assert machine.close(process) == 0
    assert not (machine.path(home) / "window.log").exists()


@pytest.mark.slow
def test_the_zips_window_sets_up_from_a_folder_and_trains(machine, release, stick):
    with zipfile.ZipFile(release.portable) as portable:
        portable.extractall(machine.path(PORTABLE.parent))
    home, screen = ART / "höme of the zip", machine.screen
    values = {"model.source": str(ART / "tiny mödel"), "save.name": "sunsets"}
    values |= {"train.steps": "6", "data.resolution": "64", "sample.steps": "1"}
    values["judge.rounds"] = "1"
    draft = {"folders": [{"path": str(ART / "mës pictures")}], "values": values}
    put(machine.path(home) / "preferences.json", json.dumps({"format": 1, "draft": draft}).encode())
    process = machine.launch(PORTABLE / "Impasto.exe", IMPASTO_HOME=str(home))

    screen.press_button_after_main("zip-welcome")
    for key in ("Up", "Return"):
        screen.xdotool("sleep", 1, "key", key)
    screen.answer_dialog("^The folder with the packages", stick)
    set_up_in_the_window(machine, home, "zip")
    screen.press_button_after_main("zip-ready")
    screen.press_main_button("zip-data")
    screen.press_main_button("zip-train")
    see_it_through(machine, process, home, "runs/sunsets", "zip")
    assert files_in(machine.path(PORTABLE)) == files_in(release.folder)


@pytest.fixture
def internet(machine, stick, tmp_path):
    """The variables that make a server on this machine stand in for PyPI and for uv's Pythons."""
    for wheel in machine.path(stick).glob("*.whl"):
        name = wheel.name.partition("-")[0].lower().replace("_", "-")
        (tmp_path / "pypi" / name).mkdir(parents=True)
        (tmp_path / "pypi" / name / wheel.name).symlink_to(wheel)
    archive = tmp_path / "cpython-3.12.99-x86_64-pc-windows-msvc-install_only.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as packed:
        packed.add(machine.path(stick) / "python", "python")
    [record] = PYTHON.glob("conda-meta/python-3*.json")
    version = record.name.split("-")[1]
    with serving(tmp_path) as server:
        python = dict(zip(("major", "minor", "patch"), map(int, version.split(".")), strict=True))
        python |= {"name": "cpython", "os": "windows", "libc": "none", "arch": {"family": "x86_64"}}
        python["url"] = f"{server.url}/{archive.name}"
        python["sha256"] = hashlib.sha256(archive.read_bytes()).hexdigest()
        listing = {f"cpython-{version}-windows-x86_64-none": python}
        (tmp_path / "pythons.json").write_text(json.dumps(listing))
        yield {
            "UV_OFFLINE": "0",
            "UV_PYTHON_DOWNLOADS_JSON_URL": f"{server.url}/pythons.json",
            "PIP_INDEX_URL": f"{server.url}/pypi",
        }


@pytest.mark.slow
def test_the_installed_window_downloads_what_it_needs_and_runs_the_demo(
    machine, internet, tiny_model
):
    home, models = ART / "höme of the installer", ART / "mödels"
    index = f'[wheels.cpu]\nindex = "{internet["PIP_INDEX_URL"]}"'
    put(machine.path(home) / "hardware.toml", index.encode())
    demo = machine.path(models) / "models--google--ddpm-cifar10-32"
    shutil.copytree(tiny_model("ddpm"), demo / "snapshots" / ("c" * 40))
    put(demo / "refs/main", b"c" * 40)
    judge = fetch_judge_model(JudgeSettings().model, SILENT)
    shutil.copytree(judge, machine.path(models) / judge.relative_to(judge.parents[2]))
    process = machine.launch(IMPASTO_HOME=str(home), HF_HUB_CACHE=str(models), **internet)

    set_up_in_the_window(machine, home, "installer")
    assert list(machine.path(home).glob("pythons/cpython-3.12.*/python.exe"))
    machine.screen.press_main_button("installer-ready")
    see_it_through(machine, process, home, "runs/demo", "installer")
    events = machine.events(home / "runs/demo")
    assert "verdict" in {event["type"] for event in events}
    assert not [event for event in events if "could not" in event.get("message", "")]


@pytest.mark.slow
def test_the_engine_saw_nothing_of_the_bundle(machine):
    notes = {file: json.loads(file.read_bytes()) for file in machine.drive_c.glob("witness/*")}
    engines = [note for note in notes.values() if "impasto.engine" in note["command"]]
    assert any("torch_cpu.dll" in name for note in engines for name in note["loaded"])
    for note in notes.values():
        note["variables"].pop("IMPASTO_COMMAND")
        assert not [name for name in note["variables"] if re.match("_PYI|_MEI|TCL_|TK_", name)]
        # Windows lets nobody delete or replace a folder that a process is working in.
        for text in (*note["variables"].values(), *note["loaded"], note["folder"]):
            assert str(PROGRAM).lower() not in text.lower()
            assert str(PORTABLE).lower() not in text.lower()


@pytest.mark.slow
def test_upgrading_during_a_run_leaves_nothing_stale(machine, release, other_version):
    machine.detach("train", "--out", RUN, "--resume", "--steps", 100_000)
    own = put(machine.path(PROGRAM) / "_internal/my notes.txt", b"mine")
    machine.install(other_version)
    assert len(machine.installed_files()) == 4
    assert machine.apps_entry()["DisplayVersion"] == "0.0.1"
    machine.install()
    assert machine.installed_files() == files_in(release.folder) | {"_internal/my notes.txt"}
    assert not (machine.path(PROGRAM) / "_internal/stale").exists()
    own.unlink()
    assert machine.impasto("pause", RUN)["status"] == "paused"


def test_uninstalling_keeps_all_that_is_the_users(machine):
    def users_files():
        folders = (machine.path(DATA), machine.path(ART), machine.path(f"C:/users/{USER}/.cache"))
        return {(file, file.stat().st_size) for folder in folders for file in folder.rglob("*")}

    before = users_files()
    own = put(machine.path(PROGRAM) / "runs/cat/cat.safetensors", b"mine")
    machine.run(PROGRAM / "uninstall-impasto.exe", "/S")
    # It goes on in a copy of itself, and deletes the original last.
    wait_for(lambda: not (machine.path(PROGRAM) / "uninstall-impasto.exe").exists())
    assert set(machine.path(PROGRAM).rglob("*")) == {own, own.parent, own.parent.parent}
    assert not machine.shortcuts()
    assert not machine.apps_entry(status=1)
    assert users_files() == before
