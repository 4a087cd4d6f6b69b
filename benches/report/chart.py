"""One bar for each workload: the best peer's figure over Stayput's, as SVG."""

import math
from html import escape

from figures import PEERS, Figures, number
from tables import main_workloads

WIDTH = 720
NAMES_WIDTH = 160
LABELS_WIDTH = 130
TOP = 54
ROW = 20
WIN, LOSS, GRID, INK = "#2a6fb0", "#c8502d", "#d5d5d5", "#222"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def chart(figures: Figures) -> str:
    leads = [
        (workload, lead, PEERS[best.system])
        for workload in main_workloads(figures)
        if (lead := figures.lead(workload)) and (best := figures.best(workload))
    ]
    logs = [0.0, *(math.log10(lead) for _, lead, _ in leads)]
    low, high = min(*logs, -0.1), max(*logs, 1)
    bottom = TOP + ROW * len(leads)

    def x_of(lead: float) -> float:
        share = (math.log10(lead) - low) / (high - low)
        return NAMES_WIDTH + share * (WIDTH - NAMES_WIDTH - LABELS_WIDTH)

    title = "How many times better Stayput is than the best peer (log scale)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 12}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}" role="img">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="22" font-size="14" font-weight="bold">{title}</text>',
    ]
    for power in range(math.ceil(low), math.floor(high) + 1):
        x, colour = x_of(10**power), GRID if power else INK
        parts.append(f'<path d="M{x:.0f} {TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x, TOP - 9, f"{10**power:g}", "middle"))
    for position, (workload, lead, peer) in enumerate(leads):
        y = TOP + ROW * position
        left, right = sorted((x_of(1), x_of(lead)))
        parts += [
            text(NAMES_WIDTH - 8, y + 14, workload, "end"),
            f'<rect x="{left:.0f}" y="{y + 3}" width="{right - left:.0f}" height="14" '
            f'fill="{WIN if lead >= 1 else LOSS}"/>',
            text(right + 6, y + 14, f"{number(lead)}  ({peer})"),
        ]
    return "\n".join([*parts, "</svg>\n"])
