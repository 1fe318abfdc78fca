"""The commands behind the Makefile's targets."""

from __future__ import annotations

import argparse
import os
import sys

from devtools import project
from devtools.envs.lock import lock_all
from devtools.envs.venvs import command_venv, server_venv
from devtools.launch.plan import DEMO_MODEL, plan_launch, prepare_demo
from devtools.project import SetupError, shown
from devtools.steps import keep_output_in, say


def _run(options: argparse.Namespace, command: list[str]) -> None:
    release = project.choose_release(options.sglang)
    device = options.device
    if device == "auto":
        device = "gpu" if project.has_gpu() else "cpu"
    elif device == "gpu":
        project.require_gpu()
    venv = server_venv(release, device, options.slow)
    os.execve(venv.bin / command[0], [str(venv.bin / command[0]), *command[1:]], venv.environment())


def _serve(options: argparse.Namespace, flags: list[str]) -> None:
    release = project.choose_release(options.sglang)
    launch = plan_launch(options.model, options.port, flags)
    keep_output_in(launch.log)
    say(f"The log is {shown(launch.log)}")
    venv = server_venv(release, launch.device)
    if launch.is_demo:
        prepare_demo(venv)
    say(f"Starting sglang {release} on the {launch.device.upper()}")
    command = [
        str(venv.bin / "python"),
        "-m",
        "devtools.launch.watch",
        str(launch.log),
        *launch.flags,
    ]
    os.execve(command[0], command, {**launch.variables, **venv.environment()})


def _draft(options: argparse.Namespace, arguments: list[str]) -> None:
    if not options.out:
        raise SetupError("Name the draft's folder: make draft OUT=DIR.")
    venv = server_venv(
        project.choose_release(options.sglang), "gpu" if project.has_gpu() else "cpu"
    )
    if not options.model:
        prepare_demo(venv)
    command = ["scale-seq", "draft", options.model or str(DEMO_MODEL), options.out, *arguments]
    os.execve(venv.bin / "scale-seq", command, venv.environment())


def _scale_seq(_options: argparse.Namespace, arguments: list[str]) -> None:
    venv = command_venv()
    os.execve(venv.bin / "scale-seq", ["scale-seq", *arguments], venv.environment())


def _adopt(_options: argparse.Namespace, arguments: list[str]) -> None:
    venv = command_venv()
    python = venv.bin / "python"
    os.execve(python, [str(python), "-m", "devtools.adopt", *arguments], venv.environment())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="What follows `--` is passed on.")
    parser.add_argument("--sglang", default="", help="default: that of patches/releases.toml")
    commands = parser.add_subparsers(required=True, dest="command")

    run = commands.add_parser("run", help="set up a patched sglang, and run a command beside it")
    run.add_argument("device", choices=["cpu", "gpu", "auto"])
    run.add_argument("--slow", action="store_true", help="add what the slow tests need")
    run.set_defaults(action=_run)

    launch = commands.add_parser("serve", help="set up a patched sglang, and start its server")
    launch.add_argument("--model", default="", help="default: the demo model")
    launch.add_argument("--port", required=True)
    launch.set_defaults(action=_serve)

    draft = commands.add_parser("draft", help="set up a patched sglang, and train a draft")
    draft.add_argument("--model", default="", help="default: the demo model")
    draft.add_argument("--out", default="")
    draft.set_defaults(action=_draft)

    commands.add_parser("scale-seq", help="run scale-seq").set_defaults(action=_scale_seq)
    commands.add_parser("adopt", help="adopt a release").set_defaults(action=_adopt)
    commands.add_parser("lock", help="resolve the pins").set_defaults(action=lambda *_: lock_all())
    listing = commands.add_parser("releases", help="list the supported releases")
    listing.set_defaults(action=lambda *_: print(*project.releases(), sep="\n"))
    return parser


def main() -> None:
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    parser = _parser()
    options, passed_on = parser.parse_args(words[:split]), words[split + 1 :]
    if options.command == "run" and not passed_on:
        parser.error("give the command to run after `--`")
    try:
        options.action(options, passed_on)
    except (SetupError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run make again to go on from here.")
