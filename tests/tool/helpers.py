"""Run the command as a user does, and look at what it leaves."""

import os
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from scale_seq.cli import main

ROOT = Path(__file__).resolve().parents[2]
GIT_IDENTITY = {
    "GIT_AUTHOR_NAME": "Tester",
    "GIT_AUTHOR_EMAIL": "tester@example.invalid",
    "GIT_COMMITTER_NAME": "Tester",
    "GIT_COMMITTER_EMAIL": "tester@example.invalid",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_EDITOR": "true",
}


def environment(**variables):
    """This process's environment, less whatever could point a command at a real sglang."""
    dropped = ("GIT_", "VIRTUAL_ENV", "SCALE_SEQ_PATCHES", "PYTHONPATH")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return {**kept, **GIT_IDENTITY, **{name: str(value) for name, value in variables.items()}}


def scale_seq(*args, code=0, cwd=None, prelude="", **variables):
    """Run the command, check its exit code and return all its output. `prelude` runs first."""
    program = f"{prelude}\nfrom scale_seq.cli import main\nmain(prog_name='scale-seq')"
    done = subprocess.run(
        [sys.executable, "-c", program, *map(str, args)],
        cwd=cwd,
        env=environment(PYTHONPATH=ROOT / "scripts", **variables),
        capture_output=True,
        text=True,
    )
    output = done.stdout + done.stderr
    assert "Traceback" not in output, output
    assert done.returncode == code, output
    return output


def run(*args, code=0, cwd=".", **variables):
    """As `scale_seq`, but in this process, which saves Python's start."""
    variables = dict.fromkeys(os.environ) | environment(**variables)
    before = os.getcwd()
    os.chdir(cwd)
    try:
        result = CliRunner(env=variables).invoke(main, list(map(str, args)), catch_exceptions=False)
    finally:
        os.chdir(before)
    assert result.exit_code == code, result.output
    return result.output


def refusal(folder, *args, **options):
    """Run a command that must refuse and change nothing under `folder`. Return its message."""
    before = snapshot(folder)
    message = run(*args, code=2, **options)
    assert snapshot(folder) == before
    assert message.count("Error: ") == 1
    return message


def git(folder, *args):
    done = subprocess.run(
        ["git", "-C", folder, *map(str, args)], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def commit_all(folder, message):
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", message)


def snapshot(folder):
    """The mode and content of every file and folder, git's own aside."""
    return {
        str(path.relative_to(folder)): (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
        if ".git" not in path.relative_to(folder).parts
    }


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def append(file, text="# An edit.\n"):
    file.write_bytes(file.read_bytes() + text.encode())
