"""Saved measurements, and the figures that follow from them.

The file is JSON: a list of setups, with the one that ran last at its end. A setup has a "machine",
"threads", "models" and "rows". A run replaces its own rows in its own setup, so figures that cannot
be compared never meet in a table. A row has:

workload, exporter, title   which together name it
unit                        "seconds" or "bytes"
cells                       by runtime: "quartiles" and "version", or a "fault" and its "reason"
limit, work                 "compute" and multiply-adds, or "memory" and bytes, if it has a share
peaks                       by limit, the rates that the same run measured
"""

import json
from statistics import geometric_mean

from .workloads import WORKLOADS


class Results:
    def __init__(self, path):
        """Raises ValueError for a file that holds something else."""
        self.path = path
        self.setups = json.loads(path.read_text()) if path.exists() else []
        keys = {"machine", "threads", "models", "rows"}
        if not isinstance(self.setups, list) or not all(
            isinstance(setup, dict) and setup.keys() == keys for setup in self.setups
        ):
            raise ValueError("it is not a list of setups")

    def add(self, conditions, rows):
        def name(row):
            return row["workload"], row["exporter"], row["title"]

        setup = next((s for s in self.setups if conditions.items() <= s.items()), {"rows": []})
        merged = {name(row): row for row in setup["rows"] + rows}.values()
        self.setups = [other for other in self.setups if other is not setup]
        self.setups.append(conditions | {"rows": list(merged)})
        self.path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.path.with_name(f"{self.path.name}.unfinished")
        unfinished.write_text(json.dumps(self.setups, indent=1) + "\n")
        unfinished.replace(self.path)


def section_rows(setup, section):
    """In the order of WORKLOADS, whatever the order of the runs was."""
    return [
        row
        for name, workload in WORKLOADS.items()
        if workload.section == section
        for row in sorted(setup["rows"], key=lambda row: (row["title"], row["exporter"]))
        if row["workload"] == name
    ]


def peers(rows):
    return list(dict.fromkeys(peer for row in rows for peer in WORKLOADS[row["workload"]].peers))


def median(row, runtime):
    return row["cells"].get(runtime, {}).get("quartiles", [None] * 3)[1]


def ratio(row, peer):
    """The peer's time or memory over Tenon's, or None."""
    ours, theirs = median(row, "tenon"), median(row, peer)
    return theirs / ours if ours and theirs else None


def share_of_peak(row):
    seconds = median(row, "tenon")
    return (
        row["work"] / seconds / row["peaks"][row["limit"]] if seconds and row.get("work") else None
    )


def mean(values):
    """The geometric mean of those that are there, or None."""
    present = [value for value in values if value]
    return geometric_mean(present) if present else None
