"""The part of `doctor` that puts a launch's flags to the patched sglang itself."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence

from scale_seq.errors import ToolError
from scale_seq.install.target import Target
from scale_seq.models.capacity import Host
from scale_seq.models.diagnosis import FAIL, OK, WARN, Diagnosis

_MODULE = "sglang.srt.scale_seq.launch.dry_run"
_ON_A_CARD = ("--device", "cuda", "--dtype", "bfloat16")


def check_flags(
    diagnosis: Diagnosis,
    target: Target,
    model: str,
    flags: Sequence[str],
    host: Host,
    has_gpu: bool,
) -> bool:
    """Adds a row for each refusal and adjustment. Returns whether the server would start."""
    # An installed sglang has its dependencies in its own environment.
    own = target.package.parent / "../../../bin/python"
    python = (
        os.path.normpath(own) if target.installed_version() and own.exists() else sys.executable
    )
    paths = filter(None, [str(target.package.parent), os.environ.get("PYTHONPATH")])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    variables |= {} if has_gpu else {"SGLANG_USE_CPU_ENGINE": "1"}
    card = host.card_gib and [host.card_gib * 1024, *host.card.capability]
    device = _ON_A_CARD if card else ("--device", "cpu")
    command = [python, "-m", _MODULE, json.dumps(card), "--model-path", model, *device, *flags]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise ToolError(f"sglang could not judge the flags ({last_line}). Mend its installation.")
    verdict = json.loads(done.stdout.splitlines()[-1])
    for level, kind in ((WARN, "adjustments"), (FAIL, "refusals")):
        for text in verdict[kind]:
            if not any(row[2].startswith(text) for row in diagnosis.rows):
                diagnosis.add(level, "flags", text)
    if not verdict["refusals"]:
        diagnosis.add(OK, "flags", f"the server takes {shlex.join(flags)}")
    return not verdict["refusals"]
