"""Tell which release a package is. A series can apply to the wrong one, so that proves nothing."""

from __future__ import annotations

import re

from packaging.version import InvalidVersion, Version

from scale_seq.errors import ToolError, name_some
from scale_seq.git import blob_id
from scale_seq.install.applied import Read
from scale_seq.install.merge import unix
from scale_seq.install.target import Target
from scale_seq.stack.series import Stack

_RELEASE_FILE = "srt/scale_seq/compat/release.py"
# The patch that the Hidden Decoding authors published keeps this in the scheduler; ours never does.
_PUBLISHED_MARKER = ("srt/managers/schedule_batch.py", b"scale_seq_factor")


class _Likeness:
    """For each release, whether each of upstream's files that its series touches is stock."""

    def __init__(self, stack: Stack, read: Read) -> None:
        stock = {s.version: s.stock_blobs.items() for s in stack.all_series()}
        paths = {path for blobs in stock.values() for path, blob in blobs if blob}
        held = {path: blob_id(unix(read(path))) for path in paths}
        self.is_stock = {
            version: {path: held[path] == blob for path, blob in blobs if blob}
            for version, blobs in stock.items()
        }

    def differing(self, version: str) -> list[str]:
        return [path for path, is_stock in self.is_stock[version].items() if not is_stock]

    def share(self, version: str) -> float:
        return sum(self.is_stock[version].values()) / max(len(self.is_stock[version]), 1)

    def closest(self) -> list[str]:
        """The releases that most of the files are from, less those that another clearly beats."""
        return [
            version
            for version in self.is_stock
            if self.share(version) > 0.5 and not any(self._beats(v, version) for v in self.is_stock)
        ]

    def clearly(self) -> str | None:
        for version in self.closest():
            if all(self._beats(version, other) for other in self.is_stock.keys() - {version}):
                return version
        return None

    def _beats(self, version: str, other: str) -> bool:
        """Whether, of the files that tell the two apart, over twice as many are `version`'s."""
        ours, theirs = self.is_stock[version], self.is_stock[other]
        votes = [ours[path] for path in ours.keys() & theirs.keys() if ours[path] != theirs[path]]
        return votes.count(True) > 2 * votes.count(False)


def identify(
    stack: Stack, target: Target, read: Read, asked: str | None = None, earlier: str | None = None
) -> str:
    """The release of the unpatched files in `read`.

    `asked` is the user's word, and `earlier` the release of the stack that was on them. Either
    settles a doubt, and neither outweighs the files.
    """
    _refuse_other_patches(stack, target, read)
    likeness = _Likeness(stack, read)
    stated, by_files = _stated_release(stack, target), likeness.clearly()
    found = by_files or stated
    if asked:
        stack.release(asked)
        if found and found not in stack.releases:
            raise _unsupported(stack, target, found, None)
        if found and found != asked:
            raise ToolError(
                f"{target.package} is sglang {found}, not {asked}. Give `--sglang {found}`, or "
                "name another target."
            )
        return asked
    if earlier in stack.releases and earlier and found in (earlier, None):
        return earlier
    if stated and stated not in stack.releases:
        raise _unsupported(stack, target, stated, by_files)
    if stated and found != stated:
        raise ToolError(
            f"{target.package} says that it is sglang {stated}, but its files are those of "
            f"{found}. Reinstall it, or give `--sglang {found}`."
        )
    return stated or _by_likeness(stack, target, likeness)


def unknown_stack_release(read: Read) -> str | None:
    """The release that a stack names in the files, once those that we know are taken off."""
    found = re.search(rb'^RELEASE = "(.+)"', read(_RELEASE_FILE) or b"", re.MULTILINE)
    return found[1].decode(errors="replace") if found else None


def unknown_stack_error(target: Target, release: str) -> ToolError:
    return ToolError(
        f"{target.package} has a stack for sglang {release} that this scale-seq does not know, and "
        "no receipt. Undo it the way that it was applied, or name its patches with --patches."
    )


def _refuse_other_patches(stack: Stack, target: Target, read: Read) -> None:
    path, marker = _PUBLISHED_MARKER
    if marker in (read(path) or b""):
        raise ToolError(
            f"{target.package} already has the published Hidden Decoding patch, which this stack "
            f"replaces. Install a stock sglang ({stack.supported}), then run this again."
        )
    if release := unknown_stack_release(read):
        raise unknown_stack_error(target, release)


def _stated_release(stack: Stack, target: Target) -> str | None:
    """The installer's or the tag's version, unless it is of the kind that a fork's build has."""
    text = target.installed_version() or target.tagged_version()
    version = _parse(text)
    is_release = version is not None and str(version) == version.base_version
    return text if is_release or text in stack.releases else None


def _by_likeness(stack: Stack, target: Target, likeness: _Likeness) -> str:
    claimed, found = _parse(target.claimed_version()), likeness.clearly()
    # A source tree's version file can be stale, so only files that are all stock overrule it.
    if claimed and not claimed.is_devrelease:
        if not {claimed.base_version, str(claimed)} & stack.releases.keys():
            if found is None or likeness.differing(found) or target.installed_version():
                raise _unsupported(stack, target, str(claimed), found)
        elif found is None and claimed.base_version in likeness.closest():
            return claimed.base_version
    if found:
        return found
    nearest = max(stack.releases, key=likeness.share)
    differing = likeness.differing(nearest)
    evidence = (
        f"it differs from the nearest, {nearest}, in {name_some(differing)}"
        if differing
        else f"its files fit {', '.join(likeness.closest())} alike"
    )
    raise ToolError(
        f"Cannot tell which release {target.package} is: {evidence}. Give the release that it "
        f"comes from with `--sglang VERSION` (supported: {stack.supported})."
    )


def _unsupported(stack: Stack, target: Target, version: str, by_files: str | None) -> ToolError:
    fork = f" If it is a fork of {by_files}, give `--sglang {by_files}`." if by_files else ""
    return ToolError(
        f"{target.package} is sglang {version}, which is not supported (supported: "
        f"{stack.supported}). Install a supported release, or carry the stack over with "
        f"`scale-seq rebase --onto VERSION`.{fork}"
    )


def _parse(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        return None
