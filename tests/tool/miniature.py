"""A tiny stand-in for sglang and a stack on it, for tests that need upstream to change on cue."""

import hashlib
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

from tool.helpers import append, commit_all, edit, git, run, write_files

UPSTREAM = {
    "__init__.py": "",
    "srt/layers.py": (
        "def rotate(x, positions):\n    return x\n\n\n"
        "class Base:\n    def reset(self):\n        pass\n\n\n"
        "class Backend(Base):\n"
        "    def __init__(self, runner):\n        self.page_size = 1\n\n"
        "    def forward(self, q, k):\n        return q\n"
    ),
    "srt/args.py": "class Args:\n    chunk_size: int = 8\n",
    "srt/pool.py": "".join(f"pool_setting_number_{i} = 'the value {i}'\n" for i in range(20)),
    "srt/registry.py": "".join(f"backend_{i} = {i}\n" for i in range(20)),
}
OUR_MODULE = """\
from sglang.srt.args import Args
from sglang.srt.layers import Backend, rotate


class Wide(Backend):
    def forward(self, q, k):
        self.reset()
        return rotate(q, self.page_size)

    def only_ours(self, args: Args):
        return args.chunk_size
"""


def message(subject, trailer=None):
    text = f"{subject}\n\nWhy: the test needs it.\n\nDrop when: the test is gone."
    return f"{text}\n\nPatch-File: {trailer}" if trailer else text


def pin(wheel, version):
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    return f'[releases."{version}"]\nwheel = "{wheel.name}"\nsha256 = "{digest}"\n'


def fold_into(checkout, topic):
    """Make the checkout's edits part of the commit whose subject starts with `topic`."""
    git(checkout, "commit", "--all", "--fixup", f"HEAD^{{/^{topic}}}")
    git(checkout, "rebase", "--interactive", "--autosquash", "upstream")


def drop(checkout, topic):
    commit = git(checkout, "rev-parse", f"HEAD^{{/^{topic}}}")
    git(checkout, "rebase", "--onto", f"{commit}^", commit)


@dataclass
class Miniature:
    """Under `root`: a stack in patches/, a wheel cache, and a checkout in work/."""

    root: Path

    @property
    def patches(self):
        return self.root / "patches"

    @property
    def work(self):
        return self.root / "work"

    @property
    def variables(self):
        """Point the command at this stack, and pip at `index`, a folder, and nothing else."""
        return {
            "SCALE_SEQ_PATCHES": self.patches,
            "SCALE_SEQ_CACHE": self.root / "cache",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": (self.root / "index").as_uri(),
        }

    def run(self, *args, **options):
        return run(*args, cwd=self.root, **{**self.variables, **options})

    def publish(self, version, changes=None, requires=()):
        """Put a release on the index. A change of None removes the file."""
        wheel = self.root / "index" / f"sglang-{version}-cp312-cp312-manylinux_2_34_x86_64.whl"
        wheel.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(wheel, "w") as archive:
            for name, text in {**UPSTREAM, **(changes or {})}.items():
                if text is not None:
                    archive.writestr(f"sglang/{name}", text)
            info = f"sglang-{version}.dist-info"
            archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\n")
            archive.writestr(
                f"{info}/METADATA",
                f"Metadata-Version: 2.1\nName: sglang\nVersion: {version}\n"
                f"Requires-Dist: torch=={version}\nRequires-Dist: requests\n"
                + "".join(f"Requires-Dist: {line}\n" for line in requires),
            )
        return wheel

    def install(self, version):
        """Unpack a published release, and return its package."""
        site = self.root / f"site-{version}"
        with zipfile.ZipFile(next((self.root / "index").glob(f"sglang-{version}-*"))) as archive:
            archive.extractall(site)
        return site / "sglang"

    def support(self, changes_by_version):
        """Add releases by hand, with whatever patches their ranges give them."""
        for version, changes in changes_by_version.items():
            append(self.patches / "releases.toml", pin(self.publish(version, changes), version))
            shutil.copy(next(self.root.glob(f"index/sglang-{version}-*")), self.root / "cache")
        self.run("export", "--regenerate")

    def listing(self):
        return (self.patches / "series").read_text().splitlines()

    def applied(self, version, path):
        """A file of that release after `scale-seq apply`."""
        shutil.rmtree(self.root / f"site-{version}", ignore_errors=True)
        package = self.install(version)
        self.run("apply", package)
        return (package / path).read_text()

    def build(self):
        """Release 1.0, with a core patch and two hooks made the way a maintainer makes them."""
        releases = 'default = "1.0"\n' + pin(self.publish("1.0"), "1.0")
        write_files(self.patches, {"releases.toml": releases, "series": ""})
        self.run("checkout", "work")
        srt = self.work / "python/sglang/srt"
        write_files(srt, {"scale_seq/model/wide.py": OUR_MODULE})
        commit_all(self.work, message("model: add the wide backend", "core/model.patch"))
        edit(srt / "pool.py", "'the value 10'", "'scale_seq'")
        commit_all(self.work, message("KV pool: widen a slot"))
        edit(srt / "registry.py", "backend_10 = 10", "backend_10 = 'scale_seq'")
        commit_all(self.work, message("registry: choose the naïve backend, " + "at length " * 9))
        self.run("export", "work")
