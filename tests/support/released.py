"""Earlier versions of scale-seq, which are run to make what their users have stored.

Each is `git archive COMMIT scripts/scale_seq patches | xz -9`: a shallow clone lacks the commits.
"""

import os
import subprocess
import sys
from pathlib import Path

VERSIONS = ("0.1.0", "0.2.0")


class Released:
    def __init__(self, version, folder):
        self.version, self.folder = version, folder
        archive = Path(__file__).parents[1] / f"released/{version}.tar.xz"
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)

    def python(self, program, *args, code=0, variables=os.environ):
        command = [sys.executable, "-c", program, *map(str, args)]
        variables = {**variables, "PYTHONPATH": str(self.folder / "scripts")}
        variables.pop("SCALE_SEQ_PATCHES", None)
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    def run(self, *args, prelude="", **options):
        return self.python(f"{prelude}\nfrom scale_seq.cli import main\nmain()", *args, **options)
