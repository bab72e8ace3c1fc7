"""Times Tenon beside other runtimes on the CPU, prints Markdown tables and draws a chart.

Each runtime has a process of its own and the same number of threads. They take turns, so that a
machine whose speed drifts slows all alike. Results are saved, and a run of some workloads replaces
only their rows. The exit status is 1 if Tenon failed, or a peer's outputs differed. Linux only.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from bench.cpu import chart, llama_cpp, machine, table
from bench.cpu.measure import Bench
from bench.cpu.models import OPERATORS
from bench.cpu.results import Results
from bench.cpu.workloads import WORKLOADS
from tests import zoo

README_CHART = zoo.ROOT / "docs" / "speed.svg"


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(WORKLOADS)
    parser.add_argument("workloads", nargs="*", help=f"any of {names}; default: all")
    parser.add_argument(
        "--models",
        type=Path,
        help="a folder of NAME-EXPORTER/model.onnx; default: export full-size models into build/",
    )
    parser.add_argument("--exporter", choices=zoo.OPSETS, action="append", help="default: both")
    parser.add_argument(
        "--threads", type=positive, default=len(os.sched_getaffinity(0)), help="default: all cores"
    )
    parser.add_argument("--turns", type=positive, default=5, help="of each runtime (default: 5)")
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        metavar="PREFIX",
        help="where llama.cpp is installed; default: where the llama-bench on PATH is",
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=zoo.ROOT / "build" / "bench.json",
        help="the file that this run merges into (default: build/bench.json)",
    )
    parser.add_argument(
        "--chart", type=Path, help="default: docs/speed.svg, once the results have all of its rows"
    )
    parser.add_argument("--redraw", action="store_true", help="show the results; measure nothing")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}; choose from {names}")
    if arguments.llama_cpp and not llama_cpp.find(arguments.llama_cpp):
        parser.error(f"{arguments.llama_cpp} has no include/llama.h")
    return arguments


def find_models(folder, workloads, exporters):
    models = sorted({workload.model for workload in workloads} - OPERATORS.keys())
    if not folder:
        return zoo.generate(models, exporters, "full") if models else zoo.CACHE / "full"
    if missing := [n for n in zoo.case_names(models, exporters) if not (folder / n).is_dir()]:
        sys.exit(f"{folder} lacks {', '.join(missing)}; name the workloads and --exporter to run.")
    return folder


def measure(arguments, results):
    """Saves after each workload, so that an interruption loses little. Returns the new rows."""
    workloads = {name: WORKLOADS[name] for name in arguments.workloads or WORKLOADS}
    exporters = arguments.exporter or zoo.OPSETS
    folder = find_models(arguments.models, workloads.values(), exporters).resolve()
    bench = Bench(folder, arguments.threads, arguments.turns, llama_cpp.find(arguments.llama_cpp))
    conditions = {"machine": machine.describe(), "threads": bench.threads, "models": str(folder)}
    peaks, rows = machine.Peaks(bench.threads), []
    for name, workload in workloads.items():
        for exporter in [""] if workload.model in OPERATORS else exporters:
            peaks.probe()
            new_rows = bench.rows(name, workload, exporter)
            peaks.probe()
            for row in new_rows:
                row["peaks"] = peaks.best  # shared, so that a better probe corrects earlier rows
                print(table.row_line(row, workload.peers), file=sys.stderr)
            rows += new_rows
            results.add(conditions, rows)
    return rows


def has_every_charted_row(setup):
    charted = {name for name, workload in WORKLOADS.items() if workload.section in chart.SECTIONS}
    return charted <= {row["workload"] for row in setup["rows"]}


def is_wrong(row):
    faults = {name: cell.get("fault") for name, cell in row["cells"].items()}
    return faults.get("tenon") or faults.get("provider") == "failed" or "differs" in faults.values()


def main():
    arguments = parse_arguments()
    try:
        results = Results(arguments.results)
    except (OSError, ValueError) as error:
        sys.exit(f"{arguments.results} holds no results: {error}. Name another with --results.")
    rows = [] if arguments.redraw else measure(arguments, results)
    if not results.setups:
        sys.exit(f"{arguments.results} has nothing to redraw.")

    setup = results.setups[-1]
    print(table.markdown(setup))
    if arguments.chart or has_every_charted_row(setup):
        path = arguments.chart or README_CHART
        path.write_text(chart.svg(setup), encoding="utf-8")
        print(f"Drew {path}", file=sys.stderr)
    return int(any(map(is_wrong, rows)))


if __name__ == "__main__":
    sys.exit(main())
