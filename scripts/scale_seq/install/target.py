"""Find the sglang package that a command works on."""

from __future__ import annotations

import importlib.util
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from urllib.parse import unquote, urlparse

from scale_seq.errors import ToolError
from scale_seq.git import Git
from scale_seq.transaction import read_if_present

_PACKAGE_PLACES = (".", "python/sglang", "sglang")
_SITE_PACKAGES = "lib/python*/site-packages"


@dataclass(frozen=True)
class Target:
    package: Path  # The folder that `import sglang` would load.

    def read(self, path: str) -> bytes | None:
        return read_if_present(self.package / path)

    def installed_version(self) -> str | None:
        """The version that an installer recorded beside the package."""
        records = list(self.package.parent.glob("sglang-*.dist-info"))
        if len(records) != 1:
            return None
        return records[0].stem.removeprefix("sglang-")

    def tagged_version(self) -> str | None:
        """The version that a checkout's last commit is tagged with."""
        git = self.git()
        tag = git and git.attempt("describe", "--tags", "--exact-match", "--match", "v[0-9]*")
        return tag.removeprefix("v") if tag else None

    def claimed_version(self) -> str | None:
        """The version less a local part such as `+cu130`. In a source tree it may be stale."""
        if installed := self.installed_version():
            return installed.partition("+")[0]
        for file in ("_version.py", "version.py"):
            pattern = rb"^__version__ = (?:version = )?['\"]([^'\"]+)"
            if found := re.search(pattern, self.read(file) or b"", re.MULTILINE):
                return found[1].decode(errors="replace").partition("+")[0]
        return self.tagged_version()

    def git(self) -> Git | None:
        """git in the package's folder, if a repository tracks the package."""
        git = Git(self.package, users_repository=True)
        return git if git.attempt("ls-tree", "HEAD", "__init__.py") else None


def find_target(path: Path | None = None) -> Target:
    """The package at or under `path`, or by default that of the current environment."""
    if path is not None:
        if target := _search(path):
            return target
        raise ToolError(
            f"There is no sglang in {path}. Name a git checkout or source tree of sglang, a "
            "virtual environment that has it, or the installed `sglang` folder."
        )
    if target := environment_target():
        return target
    raise ToolError(
        "sglang is not installed in this Python environment. Install it, activate the "
        "environment that has it, or name its folder as the target."
    )


def environment_target() -> Target | None:
    """The importable sglang, found without importing it."""
    spec = importlib.util.find_spec("sglang")
    places = list(spec.submodule_search_locations or []) if spec else []
    # Under pipx or `uv tool`, this interpreter is not that of the activated environment.
    if active := os.environ.get("VIRTUAL_ENV"):
        places.append(active)
    return next(filter(None, (_search(Path(place)) for place in places)), None)


def _search(root: Path) -> Target | None:
    sites = [root, *sorted(root.glob(_SITE_PACKAGES))]
    sources = (source for site in sites for source in _editable_sources(site))
    for folder in (base / place for base in chain(sites, sources) for place in _PACKAGE_PLACES):
        is_named = folder == root or folder.name == "sglang"
        if is_named and (folder / "__init__.py").is_file() and (folder / "srt").is_dir():
            return Target(folder.resolve())
    return None


def _editable_sources(site: Path) -> Iterator[Path]:
    """Where an editable install may lead: by the installer's record, or by a path file."""
    for record in site.glob("sglang-*.dist-info/direct_url.json"):
        with suppress(ValueError, KeyError):
            origin = json.loads(record.read_bytes())
            if origin["dir_info"]["editable"]:
                yield Path(unquote(urlparse(origin["url"]).path), origin.get("subdirectory", ""))
    for path_file in sorted(site.glob("*.pth")):
        for line in os.fsdecode(path_file.read_bytes()).splitlines():
            if os.path.isdir(site / line.rstrip()):
                yield site / line.rstrip()
