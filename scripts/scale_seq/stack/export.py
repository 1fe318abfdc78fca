"""Write a checkout's commits back to patches/."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from scale_seq import transaction
from scale_seq.errors import ToolError, name_some
from scale_seq.stack.checkout import BASE_REF, TRAILER, Checkout, fingerprint, name_in_release
from scale_seq.stack.patch import Patch
from scale_seq.stack.rehearsal import rehearse
from scale_seq.stack.series import PACKAGED_PATCHES, RELEASES_FILE, Series, Stack

_FORMAT_PATCH = (
    *("format-patch", "-1", "--stdout"),
    # Nothing that depends on the commit's id, its place in the series or git's version.
    *("--zero-commit", "--no-signature", "--no-stat", "--keep-subject"),
    # `apply` knows a release by the ids on the `index` lines, so every file needs one in full.
    *("--full-index", "--no-renames"),
    # The defaults, in case the checkout's own settings differ.
    *("--unified=3", "--diff-algorithm=myers", "--src-prefix=a/", "--dst-prefix=b/"),
)
_FILE_NAME = re.compile(r"[\w.+-]+/[\w+-][\w.+-]*\.patch", re.ASCII)
_CONFLICT_MARKER = re.compile(rb"^\+(<{7}|>{7}) ", re.MULTILINE)
_ENDS_A_MAIL_BODY = re.compile(r"^(---(\s|$)|diff -|Index: )", re.MULTILINE)


@dataclass(frozen=True)
class ExportResult:
    root: Path
    written: list[str]
    deleted: list[str]
    warnings: list[str]


def export(
    stack: Stack, checkout: Checkout, *, check: bool = False, force: bool = False
) -> ExportResult:
    """Make the checkout's series in patches/ match its commits. `check` only reports."""
    stack = _editable(stack)
    series = _read_commits(checkout)
    with transaction.exclusive(stack.root):
        if not check:
            transaction.recover(stack.root)
        stack = Stack(stack.root)
        wanted = _wanted_files(stack, checkout, series)
        agreed = {name: fingerprint(new) for name, new in wanted.items() if new is not None}
        newer = [] if force else _newer_common_patches(stack, checkout, series)
        wanted = {name: new for name, new in wanted.items() if name not in newer}
        present = {name: stack.read(name) for name in wanted if (stack.root / name).exists()}
        changes = {name: new for name, new in wanted.items() if present.get(name) != new}
        warnings = _warnings(stack, series, set(changes))
        if newer:
            warnings.append(f"Kept the newer {name_some(newer)}, which this checkout lacks.")
        if not check:
            if not force:
                _refuse_lost_updates(checkout, {n: present[n] for n in changes if n in present})
            transaction.write_all(stack.root, changes)
            checkout.known_files = agreed
            checkout.save()
    written = [name for name, content in changes.items() if content is not None]
    return ExportResult(stack.root, written, sorted(changes.keys() - written), warnings)


def _editable(stack: Stack) -> Stack:
    """An installed package's own copy of the patches is never the one to edit."""
    if stack.root != PACKAGED_PATCHES:
        return stack
    if Path("patches", RELEASES_FILE).is_file():
        return Stack(Path("patches").resolve())
    raise ToolError(
        "This scale-seq is an installed package, and will not write into itself. Run it in a "
        "clone of sglang-scale-seq, or give --patches the clone's patches folder."
    )


def _read_commits(checkout: Checkout) -> Series:
    git, commits = checkout.git, f"{BASE_REF}..HEAD"
    checkout.require_settled()
    if dirty := git.lines("status", "--porcelain"):
        raise ToolError(
            f"{checkout.folder} has changes that are in no commit: "
            f"{name_some(line.split(maxsplit=1)[1] for line in dirty)}. Commit or discard them."
        )
    if git.lines("rev-list", "--merges", commits):
        raise ToolError("The checkout has a merge commit. Flatten it with `git rebase upstream`.")
    patches = [_read_commit(checkout, c) for c in git.lines("rev-list", "--reverse", commits)]
    names = [patch.name for patch in patches]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ToolError(
            f"Several commits would be written to {name_some(repeated)}. Squash them, or give "
            "each its own `Patch-File:` line."
        )
    series = Series(checkout.release.version, tuple(patches))
    for patch in patches:
        upstream_files = [c.path for c in patch.changes if series.stock_blobs[c.path]]
        if patch.is_core and upstream_files:
            raise ToolError(
                f"{patch.name} changes upstream's {name_some(upstream_files)}, so it cannot serve "
                f"every release. Move that change to a patch under {series.version}/."
            )
    return series


def _read_commit(checkout: Checkout, commit: str) -> Patch:
    message = checkout.git.text("log", "-1", "--format=%B", commit)
    subject = message.partition("\n")[0]
    if subject.startswith(("fixup! ", "squash! ", "amend! ")):
        raise ToolError(f"'{subject}' is not squashed. Run `git rebase -i --autosquash upstream`.")
    if _ENDS_A_MAIL_BODY.search(message):
        raise ToolError(
            f"The message of '{subject}' has a line that `git am` would take for the start of "
            "the diff (`---`, `diff -` or `Index:`). Indent or reword that line."
        )
    topic = re.sub(r"[^a-z0-9]+", "-", subject.partition(":")[0].lower()).strip("-")
    trailer = TRAILER.search(message)
    name = name_in_release(trailer[1] if trailer else f"{topic}.patch", checkout.release.version)
    if not _FILE_NAME.fullmatch(name):
        raise ToolError(
            f"'{subject}' would be written to {name}. End its message with a line such as "
            f"`Patch-File: {checkout.release.version}/my-change.patch`."
        )
    mail = Patch(name, checkout.git.run(*_FORMAT_PATCH, commit))
    if not checkout.git.lines("diff-tree", "--no-commit-id", commit):
        raise ToolError(f"'{subject}' changes nothing. Drop it with `git rebase -i upstream`.")
    if b"\r\n" in mail.diff:
        raise ToolError(f"'{subject}' has CRLF line ends. Convert its files to LF and amend it.")
    if _CONFLICT_MARKER.search(mail.diff):
        raise ToolError(f"'{subject}' still has conflict markers. Resolve them and amend it.")
    header = re.sub(r"\n{3,}", "\n\n", TRAILER.sub("", mail.header)).rstrip()
    return Patch(name, f"{header}\n\n".encode() + mail.diff)


def _listing(series: Series) -> bytes:
    entries = (posixpath.relpath(patch.name, series.version) for patch in series.patches)
    return "".join(f"{entry}\n" for entry in entries).encode()


def _wanted_files(stack: Stack, checkout: Checkout, series: Series) -> dict[str, bytes | None]:
    """What each affected file under patches/ should hold; None for one to delete."""
    version = series.version
    wanted: dict[str, bytes | None] = {patch.name: patch.content for patch in series.patches}
    wanted[f"{version}/series"] = _listing(series)
    if version in stack.releases:
        in_use = {
            n for other in stack.releases if other != version for n in stack.patch_names(other)
        }
        wanted |= dict.fromkeys(set(stack.patch_names(version)) - in_use - wanted.keys())
    else:
        entry = checkout.release.as_toml().encode()
        wanted[RELEASES_FILE] = stack.read(RELEASES_FILE).rstrip() + b"\n\n" + entry
    return wanted


def _newer_common_patches(stack: Stack, checkout: Checkout, series: Series) -> list[str]:
    """Common patches that another checkout has changed and this one has not. Those stay."""
    newer = {
        patch.name: Patch(patch.name, stack.read(patch.name))
        for patch in series.patches
        if patch.is_core
        and checkout.known_files.get(patch.name) == fingerprint(patch.content)
        and (stack.root / patch.name).exists()
        and stack.read(patch.name) != patch.content
    }
    if newer:
        combined = Series(series.version, tuple(newer.get(p.name, p) for p in series.patches))
        stock = {
            path: checkout.git.run("cat-file", "blob", blob)
            for path, blob in series.stock_blobs.items()
            if blob
        }
        try:
            rehearse(combined, stock)
        except ToolError:
            return []  # They do not combine, so the export is refused as a lost update.
    return list(newer)


def _refuse_lost_updates(checkout: Checkout, overwritten: dict[str, bytes]) -> None:
    changed_elsewhere = [
        name
        for name, content in overwritten.items()
        if name.endswith(".patch") and checkout.known_files.get(name) != fingerprint(content)
    ]
    if changed_elsewhere:
        raise ToolError(
            f"{name_some(changed_elsewhere)} changed in patches/ since this checkout was made or "
            "last exported. Make a new checkout and redo your change there, or overwrite with "
            "--force."
        )


def _warnings(stack: Stack, series: Series, changed: set[str]) -> list[str]:
    warnings = [
        f"{patch.name} lacks {' and '.join(missing)} in its header."
        for patch in series.patches
        if (missing := patch.missing_header_parts())
    ]
    for other in stack.releases:
        if other != series.version and (shared := changed.intersection(stack.patch_names(other))):
            warnings.append(f"sglang {other} also uses {name_some(shared)}: test that release too.")
    return warnings
