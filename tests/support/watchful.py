"""As `sitecustomize`, it notes and refuses any use of the network or of a shell, in every process.

It sees what goes through Python. Sockets of the machine's own, such as the desktop's, are allowed.
"""

import os
import socket
import sys
from pathlib import Path

_LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
_SENDS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
SWITCHES = {"huggingface_hub": "HF_HUB_DISABLE_TELEMETRY", "onnxruntime": "ORT_DISABLE_TELEMETRY"}


class Watch:
    """Of all processes that are started from now on."""

    def __init__(self, folder, monkeypatch):
        (folder / "sitecustomize.py").write_bytes(Path(__file__).read_bytes())
        self._log = folder / "watched.log"
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        for name in (*SWITCHES.values(), "DISABLE_TELEMETRY", "DO_NOT_TRACK", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        # Whatever got past the hook would still not leave this machine.
        monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
        monkeypatch.setenv("HF_HOME", str(folder / "hf"))

    def lines(self, kind):
        lines = self._log.read_text().splitlines()
        return {line.removeprefix(f"{kind} ") for line in lines if line.startswith(kind)}


def _note(line):
    with Path(__file__).with_name("watched.log").open("a") as log:
        print(line, file=log)


def _is_forbidden(event, arguments):
    if event == "subprocess.Popen":
        return Path(arguments[0] or "").stem.lower() in ("sh", "bash", "cmd")
    if event in _SENDS:
        return arguments[0].family in (socket.AF_INET, socket.AF_INET6)
    if event == "import" and arguments[0] in SWITCHES:
        return os.environ.get(SWITCHES[arguments[0]]) != "1"
    return event in _LOOKUPS or event == "os.system"


def _hook(event, arguments):
    if _is_forbidden(event, arguments):
        _note(f"refused {event} {arguments[:2]!a}")
        raise PermissionError(f"{event} is not allowed")


if __name__ == "sitecustomize":
    _note(f"started {next((word for word in sys.orig_argv if word.startswith('impasto')), '')}")
    sys.addaudithook(_hook)
