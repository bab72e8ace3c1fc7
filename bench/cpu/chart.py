"""A setup's results as an SVG chart: a bar for each ratio, growing from 1 on a logarithmic axis."""

from math import ceil, floor, log2
from xml.sax.saxutils import escape

from . import results
from .runtimes import TITLES
from .table import LIMITS
from .workloads import FLOAT, OVERHEAD, QUANTIZED

SECTIONS = (FLOAT, QUANTIZED, OVERHEAD)
WIDTH, MARGIN, PLOT_LEFT, PLOT_RIGHT, PLOT_TOP = 840, 16, 290, 665, 92
BAR, GAP, HEADING = 13, 7, 28

# Colours that those with colour blindness can tell apart, and that show on both backgrounds.
COLOURS = {"onnxruntime": "#2f86d1", "openvino": "#e69f00", "llama.cpp": "#009e73"}

# It has a background of its own, as a page's theme need not be the one that the browser reports.
STYLE = """
text { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.bold { font-weight: 600 } .small { font-size: 11px } .faint { fill: #59636e }
.page { fill: #ffffff } .grid { stroke: #d1d9e0 } .level { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .faint { fill: #9198a1 }
  .page { fill: #0d1117 } .grid { stroke: #3d444d } .level { stroke: #f0f6fc }
}
"""


def text(x, y, words, style="", anchor="start"):
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} class="{style}">{escape(words)}</text>'


def box(x, y, width, height, peer):
    size = f'width="{width:.1f}" height="{height}"'
    return f'<rect x="{x:.1f}" y="{y}" {size} fill="{COLOURS[peer]}"/>'


def mean_ratios(rows):
    means = {p: results.mean(results.ratio(row, p) for row in rows) for p in results.peers(rows)}
    return {peer: ratio for peer, ratio in means.items() if ratio}


def entries(setup, section):
    """A label, the ratio for each peer, and the share of peak; each over both exporters."""
    rows, found = results.section_rows(setup, section), []
    for title in dict.fromkeys(row["title"] for row in rows):
        alike = [row for row in rows if row["title"] == title]
        share = results.mean(map(results.share_of_peak, alike))
        note = f"{share:.0%} of {LIMITS[alike[0]['limit']]}" if share else ""
        found.append((title, mean_ratios(alike), note))
    if section == FLOAT:
        found.append(("Geometric mean", mean_ratios(rows), ""))
    return [(title, ratios, note) for title, ratios, note in found if ratios]


class Axis:
    def __init__(self, ratios):
        self.powers = range(floor(log2(min([1, *ratios]))), ceil(log2(max([2, *ratios]))) + 1)

    def place(self, ratio):
        fraction = (log2(ratio) - self.powers[0]) / (len(self.powers) - 1)
        return PLOT_LEFT + fraction * (PLOT_RIGHT - PLOT_LEFT)

    def draw(self, bottom):
        for power in self.powers:
            x, style = self.place(2**power), "grid" if power else "level"
            yield f'<path d="M{x:.1f} {PLOT_TOP}V{bottom}" class="{style}"/>'
            yield text(x, PLOT_TOP - 6, f"{2**power:.3g}x", "small faint", "middle")


def draw_entry(axis, top, title, ratios, note):
    baseline = top + BAR * len(ratios) / 2 + 4
    yield text(MARGIN + 10, baseline, title)
    yield text(WIDTH - MARGIN, baseline, note, "small faint", "end")
    for index, (peer, ratio) in enumerate(ratios.items()):
        left, right = sorted([axis.place(1), axis.place(ratio)])
        y = top + index * BAR
        yield box(left, y, max(right - left, 1), BAR - 2, peer)
        yield text(right + 5, y + BAR - 3, f"{ratio:.2f}", "small")


def draw_heading(setup, peers):
    yield text(MARGIN, 26, "A peer's time or memory over Tenon's: over 1x, Tenon is ahead", "bold")
    yield text(MARGIN, 44, f"{setup['machine']}, threads: {setup['threads']}", "small faint")
    yield text(WIDTH - MARGIN, PLOT_TOP - 6, "Tenon's share of peak", "small faint", "end")
    for index, peer in enumerate(peers):
        yield box(PLOT_LEFT + 130 * index, 55, 11, 11, peer)
        yield text(PLOT_LEFT + 130 * index + 16, 65, TITLES[peer])


def svg(setup):
    sections = {section: found for section in SECTIONS if (found := entries(setup, section))}
    bars = [bar for found in sections.values() for _, ratios, _ in found for bar in ratios.items()]
    axis, marks, y = Axis([ratio for _, ratio in bars]), [], PLOT_TOP
    for section, found in sections.items():
        marks.append(text(MARGIN, y + HEADING - 10, section, "bold"))
        y += HEADING
        for title, ratios, note in found:
            marks += draw_entry(axis, y, title, ratios, note)
            y += BAR * len(ratios) + GAP
    size = f'width="{WIDTH}" height="{y + MARGIN}"'
    view = f'viewBox="0 0 {WIDTH} {y + MARGIN}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {view} role="img">',
        "<title>Tenon's speed on the CPU, beside other runtimes</title>",
        f"<style>{STYLE}</style>",
        f'<rect {size} rx="6" class="page"/>',
        *draw_heading(setup, dict.fromkeys(peer for peer, _ in bars)),
        *axis.draw(y),
        *marks,
        "</svg>\n",
    ]
    return "\n".join(lines)
