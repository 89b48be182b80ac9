"""Our lead over the best peer in each measure, as bars on a logarithmic axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import median

TITLE = "Times better than the best peer. The tick is the target, and the line the spread."
WIDTH = 760
LEFT_MARGIN = 250
RIGHT_MARGIN = 70
TOP_MARGIN = 40
ROW_HEIGHT = 30


@dataclass(frozen=True)
class Lead:
    title: str
    ratios: Sequence[float]  # one for each round
    target: float

    @property
    def colour(self) -> str:
        if median(self.ratios) >= self.target:
            return "#0f8b7e"
        if median(self.ratios) >= 1:
            return "#4356d6"
        return "#d1495b"


def write_chart(file: Path, leads: Sequence[Lead]) -> None:
    drawn = [value for lead in leads for value in [*lead.ratios, lead.target]]
    lowest_power = math.floor(math.log2(min(*drawn, 0.5)))
    highest_power = math.ceil(math.log2(max(drawn)))
    bottom = TOP_MARGIN + ROW_HEIGHT * len(leads)

    def x(ratio: float) -> float:
        share = (math.log2(ratio) - lowest_power) / (highest_power - lowest_power)
        return round(LEFT_MARGIN + share * (WIDTH - LEFT_MARGIN - RIGHT_MARGIN), 1)

    elements = [f'<text x="10" y="22" font-weight="bold">{TITLE}</text>']
    for power in range(lowest_power, highest_power + 1):
        ratio = 2.0**power
        elements.append(f'<path d="M{x(ratio)} 36V{bottom}" stroke="{"#333" if ratio == 1 else "#ddd"}"/>')
        elements.append(f'<text x="{x(ratio)}" y="{bottom + 16}" text-anchor="middle">{ratio:g}</text>')
    for index, lead in enumerate(leads):
        y = TOP_MARGIN + ROW_HEIGHT * index + ROW_HEIGHT // 2
        middle = median(lead.ratios)
        spread = f"M{x(min(lead.ratios))} {y}H{x(max(lead.ratios))}"
        tick = f"M{x(lead.target)} {y - 11}v22"
        elements += [
            f'<text x="10" y="{y + 4}">{escape(lead.title)}</text>',
            f'<path d="M{x(1)} {y}H{x(middle)}" stroke="{lead.colour}" stroke-width="16"/>',
            f'<path d="{spread}{tick}" stroke="#111"/>',
            f'<text x="{WIDTH - 10}" y="{y + 4}" text-anchor="end">{middle:.2f}</text>',
        ]
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 26}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        *elements,
        "</svg>",
    ]
    file.write_text("\n".join(lines) + "\n")
