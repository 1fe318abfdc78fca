"""Put a rebase's results into words: text for a terminal, Markdown for a CI summary, and JSON."""

from __future__ import annotations

import json
import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from scale_seq.rebase.drift import Finding
from scale_seq.rebase.hooks import HookFinding
from scale_seq.rebase.results import Check, PatchResult, RebaseReport, Verdict


def as_text(report: RebaseReport, patches_folder: Path | None = None) -> str:
    lines = [f"{_title(report)}: {_summary(report)}", ""]
    lines += [line for result in report.patches for line in patch_lines(result)]
    lines += [*later_lines(report), "", _findings_as_text(report.check)]
    if report.requirements:
        lines += ["", "Requirements:", *(f"  {change}" for change in report.requirements)]
    lines += ["", "Next:"]
    return "\n".join(lines + [f"  {step}" for step in _next_steps(report, patches_folder)])


def as_markdown(report: RebaseReport, patches_folder: Path | None = None) -> str:
    lines = [f"## {_escape(_title(report))}", "", f"{_summary(report)}.", ""]
    lines += ["| Patch | Result | Notes |", "| --- | --- | --- |"]
    for result in report.patches:
        notes = "<br>".join(map(_escape, result.notes))
        lines.append(f"| `{result.name}` | {result.verdict.value} | {notes} |")
    lines += [line for later in later_lines(report) for line in ("", _escape(later))]
    lines += _findings_as_markdown(report.check)
    if report.requirements:
        lines += ["", "### Requirements", "", *(f"- {_escape(c)}" for c in report.requirements)]
    lines += ["", "### Next", ""]
    if not report.fork:
        old, new = report.check.old_version, report.check.new_version
        lines += [
            f"On another machine, first run `scale-seq rebase --from {old} --onto {new}`.",
            "",
        ]
    steps = "\n".join(_next_steps(report, patches_folder)).splitlines()
    return "\n".join([*lines, *(f"    {step}" for step in steps), ""])


def as_json(report: RebaseReport) -> str:
    fields = {
        "needs_work": report.needs_work,
        "fork": report.fork,
        "checkout": report.folder,
        "patches": [asdict(p) | {"verdict": p.verdict.value} for p in report.patches],
        "later_patches": report.later_patches,
        "requirements": report.requirements,
    }
    return json.dumps(_check_fields(report.check) | fields, indent=2, default=str)


def recheck_as_text(check: Check) -> str:
    return f"{_recheck_title(check)}: {check_summary(check)}\n\n{_findings_as_text(check)}"


def recheck_as_markdown(check: Check) -> str:
    lines = [f"## {_recheck_title(check)}", "", f"{check_summary(check).capitalize()}."]
    return "\n".join([*lines, *_findings_as_markdown(check), ""])


def recheck_as_json(check: Check) -> str:
    return json.dumps(_check_fields(check) | {"needs_work": check.stops_the_start}, indent=2)


def patch_lines(result: PatchResult) -> list[str]:
    return [f"{result.verdict.value:<9} {result.name}", *(f"{'':<12}{n}" for n in result.notes)]


def later_lines(report: RebaseReport) -> list[str]:
    names = ", ".join(report.later_patches)
    return [f"Left out, though a later release has them and they apply: {names}"] if names else []


def finding_lines(finding: Finding) -> list[str]:
    return [
        f"{_label(finding):<9} {finding.name}: {finding.change}",
        f"{'':<12}{finding.path}:{finding.line} {finding.use.value} it",
    ]


def hook_lines(hook: HookFinding) -> list[str]:
    return [f"{_hook_label(hook):<9} {hook.target}", f"{'':<12}{hook.change}"]


def patches_summary(report: RebaseReport) -> str:
    verdicts = [result.verdict for result in report.patches]
    return (
        f"{verdicts.count(Verdict.CLEAN)} clean, {verdicts.count(Verdict.MERGED)} merged, "
        f"{verdicts.count(Verdict.CONFLICT)} in conflict"
    )


def check_summary(check: Check) -> str:
    return (
        f"upstream names moved or changed: {len(check.names_to_adapt)}; "
        f"hook rows that do not fit: {len(check.hooks)}"
    )


def hand_steps(folder: Path, *, has_conflicts: bool, needs_edits: bool) -> list[str]:
    """The git commands with which a maintainer mends a rebased checkout."""
    git = f"git -C {shlex.quote(str(folder))}"
    resolve = [
        f"{git} status  # Edit the files in conflict, and then, until git is done:",
        f"{git} add --all && {git} rebase --continue",
    ]
    edit = [
        f"{git} commit --all --fixup COMMIT  # After adapting a patch.",
        f"{git} rebase --interactive --autosquash upstream",
    ]
    return (resolve if has_conflicts else []) + (edit if needs_edits else [])


def _findings_as_text(check: Check) -> str:
    lines = ["No upstream name that our new files use has moved or changed."]
    if check.findings:
        lines = ["Upstream names that our new files use:"]
        lines += [line for finding in check.findings for line in finding_lines(finding)]
    if check.hooks:
        lines += ["", "Rows of the hook table:"]
        lines += [line for hook in check.hooks for line in hook_lines(hook)]
    return "\n".join(lines)


def _findings_as_markdown(check: Check) -> list[str]:
    lines = []
    if check.findings:
        lines += ["", "### Upstream names that our new files use", ""]
        lines += ["| Name | Change | Result | Where |", "| --- | --- | --- | --- |"]
    for finding in check.findings:
        lines.append(
            f"| `{finding.name}` | {_escape(finding.change)} | {_label(finding)} "
            f"| `{finding.path}:{finding.line}` {finding.use.value} it |"
        )
    if check.hooks:
        lines += ["", "### Rows of the hook table", ""]
        lines += ["| Target | Change | Result |", "| --- | --- | --- |"]
    for hook in check.hooks:
        lines.append(f"| `{hook.target}` | {_escape(hook.change)} | {_hook_label(hook)} |")
    return lines


def _check_fields(check: Check) -> dict[str, Any]:
    names = [
        {
            "name": f.name,
            "result": _label(f),
            "change": f.change,
            "path": f.path,
            "line": f.line,
            "use": f.use.value,
        }
        for f in check.findings
    ]
    hooks = [asdict(hook) | {"result": _hook_label(hook)} for hook in check.hooks]
    return {"from": check.old_version, "onto": check.new_version, "names": names, "hooks": hooks}


def _label(finding: Finding) -> str:
    if finding.breaks_import:
        return "broken"
    return "optional" if finding.calls_still_fit else "changed"


def _hook_label(hook: HookFinding) -> str:
    if not hook.stops_the_start:
        return "uncovered"
    return "missing" if hook.found is None else "changed"


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_|<>\[\]&]", r"\\\g<0>", " ".join(text.splitlines()))


def _title(report: RebaseReport) -> str:
    onto = report.fork or report.check.new_version
    return f"Rebase from sglang {report.check.old_version} onto {onto}"


def _recheck_title(check: Check) -> str:
    return f"Re-check of the names and hooks on sglang {check.new_version}"


def _summary(report: RebaseReport) -> str:
    return f"{patches_summary(report)}; {check_summary(report.check)}"


def _next_steps(report: RebaseReport, patches_folder: Path | None) -> list[str]:
    option = f" --patches {shlex.quote(str(patches_folder))}" if patches_folder else ""
    fork, needs_edits = shlex.quote(str(report.fork)), report.check.needs_review
    if report.fork and not report.needs_work:
        return [f"scale-seq apply {fork}{option}"]
    if report.folder is None:
        return [f"scale-seq rebase --onto {fork} --dir DIR{option}  # Keeps a checkout to mend."]
    folder = shlex.quote(str(report.folder))
    steps = hand_steps(report.folder, has_conflicts=report.has_conflicts, needs_edits=needs_edits)
    if report.fork:
        return [*steps, f"git -C {folder} format-patch upstream  # The series, for this fork."]
    if needs_edits:
        steps.append(f"scale-seq rebase --recheck {folder}")
    version = report.check.new_version
    return [*steps, f"scale-seq export {folder}{option}  # Writes {version}'s series."]
