"""The steps of an adoption. All but the last work under build/, on copies."""

from __future__ import annotations

import copy
import shutil
from pathlib import Path

from devtools.adopt.page import Outcome, Page
from devtools.adopt.short_set import run_short_set
from devtools.envs.lock import lock_release
from devtools.envs.pins import pin_release
from devtools.envs.venvs import server_venv
from devtools.project import SetupError
from devtools.steps import digest, exclusive, say
from scale_seq import transaction
from scale_seq.errors import ToolError, name_some
from scale_seq.rebase import carry, report
from scale_seq.rebase.results import Check, Verdict
from scale_seq.stack import wheels
from scale_seq.stack.checkout import Checkout
from scale_seq.stack.export import export
from scale_seq.stack.patch import CORE
from scale_seq.stack.series import Stack

_CORE_IS_SHARED = (
    "An edit of the overlay's files, such as the hook table or compat/, reaches every release. "
    "Put it under a range of releases."
)


class _NeedsWork(Exception):
    """Why it stopped, and what to do before running it again."""

    def __init__(self, reason: str, advice: list[str]) -> None:
        self.reason, self.advice = reason, advice


def adopt(root: Path, onto: str, local_wheel: Path | None = None) -> Page:
    page = Page(onto)
    try:
        with transaction.exclusive(root):
            transaction.recover(root)
        stack = Stack(root / "patches")
        if onto not in stack.releases:
            wheel = _wheel(root, stack, onto, local_wheel)
            page.release = wheels.release_of(wheel).version
        if page.release in stack.releases:
            page.outcome = Outcome.SUPPORTED
        else:
            _Adoption(root, stack, wheel, page).run()
    except (ToolError, SetupError, OSError) as error:
        page.outcome, page.reason = Outcome.ERROR, " ".join(str(error).split())
    return page


def _wheel(root: Path, stack: Stack, onto: str, local_wheel: Path | None) -> Path:
    """That of an earlier run's checkout, so that the tests see what was rebased."""
    if (folder := root / carry.default_folder(onto)).exists():
        return wheels.pinned_wheel(Checkout.open(folder).release, local_wheel)
    return carry.find_wheel(stack, onto, local_wheel)


class _Adoption:
    def __init__(self, root: Path, stack: Stack, wheel: Path, page: Page) -> None:
        self.root, self.stack, self.wheel, self.page = root, stack, wheel, page
        self.version = page.release
        self.folder = root / carry.default_folder(self.version)
        self.scratch = root / "build" / f"adopt-{self.version}"
        self.patches, self.locks = self.scratch / "patches", self.scratch / "requirements"

    def run(self) -> None:
        full_report = self.scratch / "report.txt"
        self.page.full_report = self._shown(full_report)
        with exclusive(self.scratch):
            self.scratch.mkdir(exist_ok=True)
            try:
                self._recheck() if self.folder.exists() else self._rebase()
                checkout = Checkout.open(self.folder)
                before = _files(self.stack.root)
                self._export(checkout)
                self._lock(self.root / "requirements" / str(checkout.rebased_from))
                self._test()
                self._write(before)
                checkout.save()
                self.page.outcome = Outcome.ADOPTED
            except _NeedsWork as stop:
                self.page.outcome = Outcome.NEEDS_WORK
                self.page.reason = f"{stop.reason} No tracked file was changed."
                again = f"make adopt ONTO={self.version}  # Goes on from that checkout."
                where = f"in {self._shown(self.folder)}, or remove it to start afresh"
                self.page.add("Next", where, [*stop.advice, again])
            full_report.write_text(self.page.as_text(in_full=True) + "\n", encoding="utf-8")

    def _rebase(self) -> None:
        say(f"Rebasing onto sglang {self.version}")
        result = carry.rebase(self.stack, self.version, folder=self.folder, local_wheel=self.wheel)
        noted = [p for p in result.patches if p.verdict is not Verdict.CLEAN or p.notes]
        noted.sort(key=lambda patch: patch.verdict is not Verdict.CONFLICT)
        lines = [f"{p.verdict.value} {p.name}: {'; '.join(p.notes)}" for p in noted]
        summary = f"from {result.check.old_version}: {report.patches_summary(result)}"
        self.page.add("Rebase", summary, [*lines, *report.later_lines(result)])
        self._add_check(result.check)
        if result.requirements:
            self.page.add("Requirements", "as the wheel states them", result.requirements)
        if result.has_conflicts:
            raise self._hand_edit("Patches are in conflict.", has_conflicts=True)
        if result.check.needs_review:
            # The short set reaches no GPU code, so a changed name needs a reader.
            raise self._hand_edit("Upstream names or hook targets have changed.")

    def _recheck(self) -> None:
        checkout = Checkout.open(self.folder)
        if checkout.release != wheels.release_of(self.wheel):
            raise ToolError(f"{self.folder} is not of {self.wheel.name}. Remove that checkout.")
        try:
            checkout.require_settled()
        except ToolError as error:
            unmerged = checkout.git.lines("diff", "--name-only", "--diff-filter=U")
            self.page.add("Checkout", str(error), unmerged)
            raise self._hand_edit("Its rebase is unfinished.", has_conflicts=True) from None
        say(f"Checking the names and hooks in {self._shown(self.folder)}")
        check = carry.recheck(checkout)
        self._add_check(check)
        if check.stops_the_start:
            raise self._hand_edit("An import or a hook would stop the start.")

    def _add_check(self, check: Check) -> None:
        pairs = [*map(report.hook_lines, check.hooks)]
        pairs += map(report.finding_lines, check.names_to_adapt)
        lines = [f"{' '.join(first.split())} - {second.strip()}" for first, second in pairs]
        self.page.add("Names and hooks", report.check_summary(check), lines)

    def _export(self, checkout: Checkout) -> None:
        say("Exporting the series to a copy of patches/")
        shutil.rmtree(self.patches, ignore_errors=True)
        shutil.copytree(self.stack.root, self.patches)
        record = copy.deepcopy(checkout)
        try:
            result = export(Stack(self.patches), checkout)
        except ToolError as error:
            self.page.add("Series", str(error))
            raise self._hand_edit("The checkout cannot be exported.") from None
        finally:
            record.save()  # It has agreed with the copy alone so far.
        changed = [n for n in result.written if n.endswith(".patch")]
        changed = [n for n in changed if not n.startswith(f"{self.version}/")]
        core = [name for name in changed if name.startswith(f"{CORE}/")]
        own = [name for name in changed if name not in core]
        lines = [f"for this release: {', '.join(own)}"] if own else []
        if core:
            lines.append(
                f"edited for EVERY release, though only {self.version} is tested here, so run "
                f"`make ci`: {', '.join(core)}"
            )
        num_patches = len(Stack(self.patches).series(self.version).patches)
        summary = f"{num_patches} patches, {len(changed)} of them new or edited"
        self.page.add("Series", summary, [*lines, *result.warnings])

    def _lock(self, neighbour: Path) -> None:
        own, stamp = self.locks / "cpu.in", self.scratch / "locked.stamp"
        shared = [*sorted(neighbour.parent.glob("*.in")), self.root / "pyproject.toml"]
        if own.exists() and stamp.exists() and stamp.read_text() == digest(own, *shared):
            return
        try:
            if own.exists():  # It may have been edited by hand.
                lock_release(self.version, self.locks, neighbour=neighbour)
            else:
                pin_release(self.wheel, self.locks, neighbour)
        except SetupError as error:
            self.page.add("Pins", str(error))
            raise _NeedsWork("Its pins do not resolve.", [f"Edit {self._shown(own)}."]) from None
        stamp.write_text(digest(own, *shared))
        pins = [line for line in own.read_text().splitlines() if line and line[0] != "#"]
        locked = ", ".join(sorted(file.name for file in self.locks.glob("*.txt")))
        self.page.add("Pins", f"locked in {locked}", [", ".join(pins)])

    def _test(self) -> None:
        # From the index, as a user's is: the pinned wheel is for one version of Python.
        venv = server_venv(self.version, "cpu", locks=self.locks, patches=self.patches)
        log = self.scratch / "tests.log"
        say(f"Running the short set, into {self._shown(log)}")
        tests = run_short_set(self.root, venv, self.patches, log)
        self.page.add("Short set, on the CPU", tests.summary, tests.problems)
        if not tests.passed:
            stop = self._hand_edit("The short set did not pass.")
            pins = self._shown(self.locks / "cpu.in")
            stop.advice.insert(0, f"Read {self._shown(log)}. A missing package goes in {pins}.")
            raise stop

    def _write(self, before: dict[str, bytes]) -> None:
        after = _files(self.patches)
        changes = {
            f"patches/{name}": after.get(name)
            for name in sorted(before.keys() | after.keys())
            if before.get(name) != after.get(name)
        }
        changes |= {f"requirements/{self.version}/{n}": c for n, c in _files(self.locks).items()}
        with transaction.exclusive(self.root), transaction.exclusive(self.stack.root):
            if moved := {name for name, _ in before.items() ^ _files(self.stack.root).items()}:
                raise ToolError(
                    f"{name_some(moved)} changed in patches/ during the tests, so nothing was "
                    "written. Run this again."
                )
            transaction.write_all(self.root, changes)
        self.page.add("Wrote", f"{len(changes)} files", [", ".join(changes)])

    def _hand_edit(self, reason: str, *, has_conflicts: bool = False) -> _NeedsWork:
        folder = self.folder.relative_to(self.root)
        steps = report.hand_steps(folder, has_conflicts=has_conflicts, needs_edits=True)
        return _NeedsWork(reason, [_CORE_IS_SHARED, *steps])

    def _shown(self, path: Path) -> str:
        return str(path.relative_to(self.root))


def _files(folder: Path) -> dict[str, bytes]:
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    files = (file for file in files if file.suffix != ".pyc")  # The rules are imported in place.
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
