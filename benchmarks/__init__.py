"""Benchmarks that drive Hidden Decoding servers over HTTP. Run `python -m benchmarks --help`."""

import sys
from pathlib import Path

# The launcher is in scripts/devtools, and a bare clone must do for a run on a GPU host.
sys.path.append(str(Path(__file__).resolve().parents[1] / "scripts"))
