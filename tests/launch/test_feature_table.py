"""The docs' table is the server's."""

from scale_seq.models.rules import features
from support.commands import ROOT


def row(feature):
    needs = [
        feature.needs_gpu and "a GPU",
        feature.needs and feature.needs.title,
    ]
    excluded = [
        f"{', '.join(other.title for other in others)} ({reason})"
        for reason, others in feature.excludes.items()
    ]
    title = feature.title[0].upper() + feature.title[1:]
    if feature.name.startswith("--"):
        title += f", `{feature.name}`"
    if feature.gives_way:
        title += ", which gives way"
    return f"| {title} | {', '.join(filter(None, needs))} | {'; '.join(excluded)} |"


def table():
    rows = (
        row(each) for each in features.FEATURES if each.needs_gpu or each.needs or each.excludes
    )
    return "\n".join(["| Feature | Needs | Not with |", "| --- | --- | --- |", *rows])


def test_the_docs_have_the_table():
    assert f"-->\n{table()}\n\n" in (ROOT / "docs/features.md").read_text(), f"\n{table()}"
