"""The docs' table is the server's."""

from scale_seq.models.rules import features
from support.commands import ROOT


def row(feature):
    needs = [
        feature.releases_in_words and f"sglang {feature.releases_in_words}",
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
    if feature not in features.FEATURES:
        title += ", which is switched off and not refused"
    return f"| {title} | {', '.join(filter(None, needs))} | {'; '.join(excluded)} |"


def table():
    rows = map(row, (*features.FEATURES, features.WINDOW_POOL))
    return "\n".join(["| Feature | Needs | Not with |", "| --- | --- | --- |", *rows])


def test_the_docs_have_the_table():
    assert f"-->\n{table()}\n\n" in (ROOT / "docs/features.md").read_text(), f"\n{table()}"
