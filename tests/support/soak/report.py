"""What happened in a round, or in several: events, gaps from the reference, and faults."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from support.parity import Gap

_KEPT, _SHOWN = 5, 2  # examples of each kind of fault
_SHOWN_EXCHANGES = 8


class Fault(Exception):
    """Something wrong, with the exchanges that show it. It ends only its own conversation."""

    def __init__(self, kind, *exchanges, detail=""):
        super().__init__(kind)
        self.kind, self.exchanges, self.detail = kind, exchanges, detail

    def __str__(self):
        return "\n  ".join(
            filter(None, [self.detail, *map(str, self.exchanges[:_SHOWN_EXCHANGES])])
        )


@dataclass
class Gaps:
    """Between numbers from the server and the reference's."""

    count: int = 0
    total: float = 0.0
    largest: float = 0.0

    def add(self, other):
        self.count += other.count
        self.total += other.total
        self.largest = max(self.largest, other.largest)

    @property
    def gap(self):
        return Gap(self.total / max(self.count, 1), self.largest)


class Report:
    def __init__(self):
        self.events = Counter()
        self.expected = set()  # the events that must have happened
        self.of_features = set()  # those of them that show a feature to act
        self.gaps = defaultdict(Gaps)
        self.faults = Counter()
        self.examples = defaultdict(list)

    def fault(self, fault):
        self.faults[fault.kind] += 1
        if self.faults[fault.kind] == 1:  # a round may go on for minutes
            print(f"Found: {fault.kind}", flush=True)
        if self.faults[fault.kind] <= _KEPT:
            records = [exchange.record() for exchange in fault.exchanges]
            self.examples[fault.kind].append({"summary": str(fault), "exchanges": records})

    def add(self, other):
        self.events.update(other.events)
        self.faults.update(other.faults)
        self.expected |= other.expected
        for name, gaps in other.gaps.items():
            self.gaps[name].add(gaps)

    @property
    def missing(self):
        return sorted(name for name in self.expected if not self.events[name])

    def describe_missing(self):
        return [f"never happened: {name}" for name in self.missing]

    def describe_faults(self):
        return [
            "\n  ".join([f"{kind} ({self.faults[kind]}):", *(e["summary"] for e in kept[:_SHOWN])])
            for kind, kept in self.examples.items()
        ]

    def figures(self):
        """For JSON."""
        return {
            "events": dict(sorted(self.events.items())),
            "missing": self.missing,
            "gaps": {name: {"count": g.count, **g.gap._asdict()} for name, g in self.gaps.items()},
            "faults": dict(self.faults),
        }

    def __str__(self):
        names = sorted(self.expected | set(+self.events))
        lines = [f"{self.events[name]:>12,}  {name}" for name in names]
        lines += [
            f"{gaps.count:>12,}  {name} beside the reference: "
            f"mean gap {gaps.gap.mean:.2g}, largest {gaps.largest:.2g}"
            for name, gaps in self.gaps.items()
        ]
        return "\n".join(lines)
