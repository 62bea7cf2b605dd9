"""Runs the checks that arrive on standard input, one to a line, until that closes."""

import faulthandler
import importlib
import json
import os
import sys
import traceback
from typing import Any

from impasto.machine.probe import MARKER
from impasto_backends.activation import activate
from impasto_backends.policy import Policy
from impasto_system.errors import ImpastoError


def _say(message_type: str, **fields: Any) -> None:
    # One write, so that a library's own output cannot land in the middle.
    line = f"\n{MARKER}{json.dumps({'type': message_type, **fields})}\n"
    os.write(sys.stdout.fileno(), line.encode())


def _start(backend: str, gpu: int | None) -> None:
    policy = activate(backend, gpu)
    from impasto.engine.device.policy import apply_policy, require_chosen_card

    require_chosen_card()
    apply_policy(policy)


def _run(request: dict[str, Any]) -> None:
    from impasto.engine.device.policy import apply_policy
    from impasto.engine.probe.checks import is_sound, settle

    fields = request["policy"].items()
    values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields}
    policy = Policy(**values)
    module, _, function = request["target"].partition(":")
    _say("running")
    try:
        device = apply_policy(policy)
        detail = getattr(importlib.import_module(module), function)(policy, **request["arguments"])
        settle(device)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0][:500]
        detail = f"{type(error).__name__}: {first_line}"
        # A full drive or a broken library says nothing against the card.
        is_blameless = isinstance(error, OSError | ImportError | MemoryError)
    else:
        _say("passed", detail=detail if isinstance(detail, str) else "")
        return
    _say("failed", detail=detail, poisoned=not is_sound(policy), blameless=is_blameless)


def main() -> None:
    faulthandler.enable()
    try:
        _start(*json.loads(sys.argv[1]))
    except ImpastoError as error:
        _say("unusable", cause=error.cause, remedy=error.remedy)
        return
    _say("ready")
    for line in sys.stdin:
        _run(json.loads(line))


if __name__ == "__main__":
    main()
