"""python benchmarks/chart.py: draw docs/benchmarks.svg from the first table of docs/benchmarks.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
WORK = ["1.6 GB: save", "1.6 GB: restore, cold", "1.6 GB: restore, warm", "20,000 small: save"]
WIDTH, ROW, LONGEST = 400, 20, 230


def times(work):
    row = re.search(rf"^\| {re.escape(work)} \| (.+?) \| (.+?) \|", (DOCS / "benchmarks.md").read_text(), re.MULTILINE)
    pairs = [("tensorkeep", row[1]), *(peer.rsplit(" ", 1) for peer in row[2].split(", "))]
    return sorted((float(ms.replace(",", "")), name) for name, ms in pairs)


def panel(number, work):
    bars = times(work)
    yield f'<g transform="translate({number % 2 * WIDTH + 10},{number // 2 * 9 * ROW + 24})">'
    yield f'<text font-weight="bold">{work} (ms)</text>'
    for index, (ms, name) in enumerate(bars, 1):
        length, colour = LONGEST * ms / bars[-1][0], "#2563eb" if name == "tensorkeep" else "#a8b0bc"
        yield f'<text x="84" y="{index * ROW + 4}" text-anchor="end">{name}</text>'
        yield f'<rect x="90" y="{index * ROW - 8}" width="{length:.0f}" height="15" fill="{colour}"/>'
        yield f'<text x="{length + 95:.0f}" y="{index * ROW + 4}">{ms:,.0f}</text>'
    yield "</g>"


parts = [line for number, work in enumerate(WORK) for line in panel(number, work)]
size = f'width="{2 * WIDTH}" height="{18 * ROW}"'
head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
(DOCS / "benchmarks.svg").write_text("\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))
