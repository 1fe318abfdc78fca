"""Tell which release a package is, by the hashes of the files that each series touches."""

from __future__ import annotations

from collections.abc import Mapping

from scale_seq.errors import ToolError, name_some
from scale_seq.git import blob_id
from scale_seq.install.target import Target
from scale_seq.stack.rehearsal import Files, with_lf
from scale_seq.stack.series import Series, Stack

# The patch that the Hidden Decoding authors published keeps this in the scheduler; ours never does.
_PUBLISHED_MARKER = ("srt/managers/schedule_batch.py", b"scale_seq_factor")


def read_files(target: Target, series: Series, assumed: Files) -> Files:
    """The files that the series touches, as they would be once `assumed` was written."""
    return {p: assumed[p] if p in assumed else target.read(p) for p in series.stock_blobs}


def patched_series(stack: Stack, target: Target) -> Series | None:
    """The series whose result the package already holds, whoever applied it."""
    for series in stack.all_series():
        if series.patches and not _differing(read_files(target, series, {}), series.patched_blobs):
            return series
    return None


def stock_series(stack: Stack, target: Target, assumed: Files) -> Series:
    """The series that fits the unpatched package, or an error that says why none does."""
    path, marker = _PUBLISHED_MARKER
    if marker in (target.read(path) or b""):
        raise ToolError(
            f"{target.package} already has the published Hidden Decoding patch, which this stack "
            f"replaces. Install a stock sglang ({stack.supported}), then run this again."
        )
    installed = target.installed_version()
    misfits = {}
    for series in stack.all_series():
        files = read_files(target, series, assumed)
        # A file of ours that an uninstall left behind is not in the way.
        misfits[series.version] = [
            path
            for path in _differing(files, series.stock_blobs)
            if series.stock_blobs[path] or _differing({path: files[path]}, series.patched_blobs)
        ]
        if not misfits[series.version] and _may_be(installed, series.version):
            return series
    raise _explain(stack, target, misfits)


def _may_be(installed: str | None, version: str) -> bool:
    """A build from source has a development version, which says nothing; the hashes decide."""
    return installed in (None, version) or ".dev" in (installed or "")


def _differing(files: Files, blobs: Mapping[str, str | None]) -> list[str]:
    return [path for path, content in files.items() if blob_id(with_lf(content)) != blobs[path]]


def _explain(stack: Stack, target: Target, misfits: dict[str, list[str]]) -> ToolError:
    found = target.claimed_version()
    if found in misfits:
        return ToolError(
            f"{target.package} is sglang {found}, but files that the stack touches were edited, "
            f"added or removed: {name_some(misfits[found])}. Move your changes aside and restore "
            "the stock files (with git, or by reinstalling sglang), then run this again."
        )
    if found:
        return ToolError(
            f"{target.package} is sglang {found}, which is not supported (supported: "
            f"{stack.supported}). Install a supported release, or carry the stack over with "
            "`scale-seq rebase --onto VERSION`."
        )
    closest = min(misfits, key=lambda version: len(misfits[version]))
    return ToolError(
        f"{target.package} states no version and matches no supported release (supported: "
        f"{stack.supported}). It differs from {closest} in {name_some(misfits[closest])}. Restore "
        "those files if they were edited, or switch to a supported release."
    )
