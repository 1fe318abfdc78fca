"""The generated patches, which only add files: the release's name, and the overlay's folders."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from scale_seq.git import TOOL_EMAIL, TOOL_NAME, blob_id
from scale_seq.stack.patch import CORE, PACKAGE_PREFIX, RELEASE_PATCH, Patch

OVERLAY = "overlay/sglang"
OUR_PACKAGE = "srt/scale_seq/"
RELEASE_MODULE = f"{OUR_PACKAGE}compat/release.py"

Overlay = dict[str, bytes]  # Contents by path under the `sglang` package.

_LEFTOVERS = ("~", "#", ".pyc", ".orig", ".rej")  # Of editors, Python and merges.
_RELEASE_REASON = """\
Why: the hook table and compat/ choose by release, and a source tree or a
fork does not state a version that can be relied on. `scale-seq export`
generates this patch.

Drop when: the stack supports one release only."""
_USUAL_END = "Drop when: sglang serves Hidden Decoding models itself."


def read_overlay(root: Path) -> Overlay:
    """The files that a stack adds, with LF line ends however git checked them out."""
    folder = root / OVERLAY
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*")}
    return {
        path: file.read_bytes().replace(b"\r\n", b"\n")
        for path, file in sorted(files.items())
        if file.is_file() and "/." not in f"/{path}" and not path.endswith(_LEFTOVERS)
    }


def release_patch(version: str) -> Patch:
    source = f'"""The sglang release that the stack was applied to."""\n\nRELEASE = "{version}"\n'
    message = f"release: say that this is sglang {version}\n\n{_RELEASE_REASON}"
    return _adding(f"{version}/{RELEASE_PATCH}", message, {RELEASE_MODULE: source.encode()})


def core_patches(overlay: Mapping[str, bytes]) -> tuple[Patch, ...]:
    """One for each folder of our package, and core/base.patch for the other files."""
    folders: dict[str, Overlay] = defaultdict(dict)
    for path, content in sorted(overlay.items()):
        folder, slash, _ = path.removeprefix(OUR_PACKAGE).partition("/")
        folders[folder + slash if slash and path.startswith(OUR_PACKAGE) else ""][path] = content
    patches = []
    for folder, files in sorted(folders.items()):
        topic = folder.rstrip("/") or "base"
        message = _message(topic, files.get(f"{OUR_PACKAGE}{folder}__init__.py", b""))
        patches.append(_adding(f"{CORE}/{topic}.patch", message, files))
    return tuple(patches)


def _message(topic: str, init: bytes) -> str:
    """The folder's docstring is the reason, and may end in a `Drop when:` paragraph."""
    try:
        reason = ast.get_docstring(ast.parse(init))
    except SyntaxError:
        reason = None
    reason = reason or "Hidden Decoding models need these files."
    end = "" if "\nDrop when:" in reason else f"\n\n{_USUAL_END}"
    return f"{topic}: add its files from patches/{OVERLAY}\n\nWhy: {reason}{end}"


def _adding(name: str, message: str, files: Mapping[str, bytes]) -> Patch:
    header = (
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001\n"
        f"From: {TOOL_NAME} <{TOOL_EMAIL}>\n"
        "Date: Sat, 1 Jan 2000 00:00:00 +0000\n"
        f"Subject: {message}\n\n"
    )
    return Patch(name, header.encode() + b"".join(map(_new_file, files, files.values())))


def _new_file(path: str, content: bytes) -> bytes:
    """As `git format-patch` writes it."""
    path = PACKAGE_PREFIX + path
    diff = f"diff --git a/{path} b/{path}\nnew file mode 100644\n"
    diff += f"index {'0' * 40}..{blob_id(content)}\n"
    if not content:
        return diff.encode()
    lines = content.removesuffix(b"\n").split(b"\n")
    span = f"1,{len(lines)}" if len(lines) > 1 else "1"
    diff += f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +{span} @@\n"
    end = b"" if content.endswith(b"\n") else b"\\ No newline at end of file\n"
    return diff.encode() + b"".join(b"+%b\n" % line for line in lines) + end
