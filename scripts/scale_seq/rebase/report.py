"""Put a rebase's results into words: text for a terminal, Markdown for a CI summary."""

from __future__ import annotations

import shlex
from pathlib import Path

from scale_seq.rebase.carry import RebaseReport, Verdict
from scale_seq.rebase.drift import Finding


def as_text(report: RebaseReport, patches_folder: Path | None = None) -> str:
    lines = [f"{_title(report)}: {_summary(report)}", ""]
    for result in report.patches:
        lines.append(f"{result.verdict.value:<9} {result.name}")
        lines += [f"{'':<12}{note}" for note in result.notes]
    lines += ["", findings_as_text(report.findings)]
    if report.requirements:
        lines += ["", "Requirements:", *(f"  {change}" for change in report.requirements)]
    lines += ["", "Next:"]
    return "\n".join(lines + [f"  {step}" for step in _next_steps(report, patches_folder)])


def findings_as_text(findings: list[Finding]) -> str:
    if not findings:
        return "No upstream name that our new files use has moved or changed."
    lines = ["Upstream names that our new files use:"]
    for finding in findings:
        lines.append(f"{_label(finding):<9} {finding.name}: {finding.change}")
        lines.append(f"{'':<12}{finding.path}:{finding.line} {finding.use.value} it")
    return "\n".join(lines)


def as_markdown(report: RebaseReport, patches_folder: Path | None = None) -> str:
    lines = [f"## {_title(report)}", "", f"{_summary(report)}.", ""]
    lines += ["| Patch | Result | Notes |", "| --- | --- | --- |"]
    for result in report.patches:
        notes = "<br>".join(map(_escape, result.notes))
        lines.append(f"| `{result.name}` | {result.verdict.value} | {notes} |")
    if report.findings:
        lines += ["", "### Upstream names that our new files use", ""]
        lines += ["| Name | Change | Result | Where |", "| --- | --- | --- | --- |"]
    for finding in report.findings:
        lines.append(
            f"| `{finding.name}` | {_escape(finding.change)} "
            f"| {_label(finding)} "
            f"| `{finding.path}:{finding.line}` {finding.use.value} it |"
        )
    if report.requirements:
        lines += ["", "### Requirements", "", *(f"- {_escape(c)}" for c in report.requirements)]
    repeat = f"scale-seq rebase --from {report.old_version} --onto {report.new_version}"
    lines += ["", "### Next", "", f"On another machine, first run `{repeat}`.", ""]
    return "\n".join([*lines, "```sh", *_next_steps(report, patches_folder), "```", ""])


def _label(finding: Finding) -> str:
    if finding.breaks_import:
        return "broken"
    return "optional" if finding.calls_still_fit else "changed"


def _escape(text: str) -> str:
    return text.replace("*", r"\*").replace("_", r"\_").replace("|", r"\|")


def _title(report: RebaseReport) -> str:
    return f"Rebase from sglang {report.old_version} onto {report.new_version}"


def _summary(report: RebaseReport) -> str:
    verdicts = [result.verdict for result in report.patches]
    return (
        f"{verdicts.count(Verdict.CLEAN)} clean, {verdicts.count(Verdict.MERGED)} merged, "
        f"{verdicts.count(Verdict.CONFLICT)} in conflict; "
        f"upstream names moved or changed: {len(report.names_to_adapt)}"
    )


def _next_steps(report: RebaseReport, patches_folder: Path | None) -> list[str]:
    folder = shlex.quote(str(report.folder))
    steps = []
    if report.has_conflicts:
        steps += [
            f"git -C {folder} status  # Edit the files in conflict, and then, until git is done:",
            f"git -C {folder} add --all && git -C {folder} rebase --continue",
        ]
    if report.names_to_adapt:
        steps += [
            f"git -C {folder} commit --all --fixup COMMIT  # After adapting a patch to the names.",
            f"git -C {folder} rebase --interactive --autosquash upstream",
            f"scale-seq rebase --recheck {folder}",
        ]
    option = f" --patches {shlex.quote(str(patches_folder))}" if patches_folder else ""
    return [*steps, f"scale-seq export {folder}{option}  # Writes {report.new_version}'s series."]
