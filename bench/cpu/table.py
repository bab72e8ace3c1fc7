"""A setup's results as Markdown."""

from . import results
from .runtimes import TITLES
from .workloads import FLOAT, SECTIONS

LIMITS = {"compute": "FMA", "memory": "bandwidth"}
LONGEST_REASON = 300


def amount(value, unit):
    if unit == "bytes":
        return f"{value / 1e6:.0f} MB"
    value, name = (value * 1e6, "µs") if value < 1e-4 else (value * 1e3, "ms")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {name}"


def measurement(row, runtime):
    cell = row["cells"].get(runtime, {})
    if "quartiles" not in cell:
        return cell.get("fault", "")
    low, median, high = cell["quartiles"]
    return f"{amount(median, row['unit'])} ±{(high - low) / 2 / median:.0%}"


def share(row):
    fraction = results.share_of_peak(row)
    return f"{fraction:.0%} of {LIMITS[row['limit']]}" if fraction else ""


def line(cells):
    return f"| {' | '.join(cells)} |"


def row_line(row, peers, with_share=True):
    cells = [row["title"], row["exporter"], measurement(row, "tenon"), *[share(row)] * with_share]
    for peer in peers:
        ratio = results.ratio(row, peer)
        cells += [measurement(row, peer), f"{ratio:.2f}" if ratio else ""]
    return line(cells)


def mean_line(rows, peers, with_share):
    cells = ["Geometric mean", "", "", *[""] * with_share]
    for peer in peers:
        ratios = [ratio for row in rows if (ratio := results.ratio(row, peer))]
        cells += [f"{len(ratios)} rows", f"**{results.mean(ratios):.2f}**"] if ratios else ["", ""]
    return line(cells)


def section_lines(section, rows):
    peers, with_share = results.peers(rows), any(map(share, rows))
    heading = [section, "Exporter", "Tenon", *["Share of peak"] * with_share]
    heading += [cell for peer in peers for cell in (TITLES[peer], "Ratio")]
    lines = [line(heading), "|---" * len(heading) + "|"]
    lines += [row_line(row, peers, with_share) for row in rows]
    return [*lines, mean_line(rows, peers, with_share)] if section == FLOAT else lines


def span(values, digits):
    """One figure, or a range if the rows are of several runs."""
    return " to ".join(dict.fromkeys(f"{value:.{digits}f}" for value in (min(values), max(values))))


def heading_lines(setup):
    cells = [(name, row["cells"].get(name, {})) for name in TITLES for row in setup["rows"]]
    versions = [f"{TITLES[name]} {cell['version']}" for name, cell in cells if "version" in cell]
    flops = [2e-9 * row["peaks"]["compute"] for row in setup["rows"]]
    gigabytes = [1e-9 * row["peaks"]["memory"] for row in setup["rows"]]
    return [
        f"{setup['machine']}, threads: {setup['threads']}. "
        f"Measured peaks: {span(flops, 0)} GFLOP/s of FMA, and {span(gigabytes, 1)} GB/s.",
        f"{', '.join(dict.fromkeys(versions))}.",
        "Medians, ± half the distance between the quartiles. "
        "A ratio is the other's figure over Tenon's, so over 1 favours Tenon.",
    ]


def fault_lines(rows):
    notes = [
        f"- {TITLES[name]} ({cell['fault']}): {cell['reason'][:LONGEST_REASON]}"
        for row in rows
        for name, cell in row["cells"].items()
        if "fault" in cell
    ]
    return list(dict.fromkeys(notes))


def markdown(setup):
    blocks = [heading_lines(setup)]
    for section in SECTIONS:
        if rows := results.section_rows(setup, section):
            blocks += [section_lines(section, rows), fault_lines(rows)]
    return "\n\n".join("\n".join(block) for block in blocks if block)
