"""The first run of a new user: `make serve`, then a question through the `openai` client."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from importlib import metadata

import openai
import pytest

from devtools.project import ROOT
from scale_seq.serving.local import free_port

pytestmark = pytest.mark.slow

START_SECONDS = 900
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("serve") / "serve.log"


@pytest.fixture(scope="module")
def client(log):
    port = free_port()
    command = ["make", "serve", f"PORT={port}", f"SGLANG={metadata.version('sglang')}"]
    # A user's shell has none of the variables that the other tests set for their servers.
    ours = ("SGLANG_", "HF_HUB_OFFLINE", "TRITON_INTERPRET")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    with log.open("w") as output:
        make = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while "curl " not in log.read_text():
            assert make.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(make.pid, signal.SIGTERM)  # a background job ignores SIGINT
        make.wait()


def ask(client, **options):
    return client.chat.completions.create(
        model="default", messages=QUESTION, temperature=0, max_tokens=16, **options
    )


def test_the_demo_names_paris_streamed_and_not(client):
    whole = ask(client).choices[0].message.content
    chunks = [chunk.choices[0].delta.content or "" for chunk in ask(client, stream=True)]
    assert "Paris" in whole
    assert "".join(chunks) == whole and len(chunks) > 2


def test_the_demo_says_what_it_shows(client, log):
    assert "shows the plumbing, not the method's gain" in log.read_text()


def test_it_says_little_and_ends_with_a_command_that_works(client, log):
    *progress, command = log.read_text().splitlines()
    assert len(progress) < 12 and all(line.startswith("==> ") for line in progress)
    assert "Paris" in subprocess.check_output(command, shell=True, text=True)


def test_the_responses_route_answers(client):
    model = client.models.list().data[0].id  # newer releases check the name on this route
    question = QUESTION[0]["content"]
    answer = client.responses.create(
        model=model, input=question, temperature=0, max_output_tokens=16
    )
    assert "Paris" in answer.output_text
