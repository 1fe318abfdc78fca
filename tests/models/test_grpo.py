"""The GRPO example learns, and at each step the server samples from the trainer's own model."""

import re
import subprocess
import sys
from statistics import mean

import pytest

from support.commands import ROOT, environment
from support.parity import FLOAT32
from support.server import unused_models

pytestmark = pytest.mark.slow


def test_the_reward_rises():
    env = environment() | {"SGLANG_DISABLED_MODEL_ARCHS": unused_models()}
    command = [sys.executable, ROOT / "examples/grpo.py"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    steps = re.findall(r"reward (\S+), log-probability gap (\S+)", done.stdout)
    rewards, gaps = zip(*((float(reward), float(gap)) for reward, gap in steps), strict=True)
    assert mean(rewards[:3]) < 0.3
    assert mean(rewards[-3:]) > 0.7
    assert max(gaps) <= FLOAT32.largest
