"""Our lead in each row, as bars on a logarithmic axis."""

import math
from html import escape
from statistics import median

TITLE = "Times better than the best peer. The tick is the target, and the line the spread."
LEFT, WIDTH, ROW = 250, 760, 30


def write_chart(file, leads):
    """`leads`: by title, the ratios of the rounds and the target."""
    every = [value for values, target in leads.values() for value in [*values, target]]
    low, high = math.floor(math.log2(min(*every, 0.5))), math.ceil(math.log2(max(every)))

    def x(ratio):
        return round(LEFT + (math.log2(ratio) - low) / (high - low) * (WIDTH - LEFT - 70), 1)

    bottom = 40 + ROW * len(leads)
    parts = [f'<text x="10" y="22" font-weight="bold">{TITLE}</text>']
    for ratio in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{x(ratio)} 36V{bottom}" stroke="{"#333" if ratio == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x(ratio)}" y="{bottom + 16}" text-anchor="middle">{ratio:g}</text>')
    for index, (title, (values, target)) in enumerate(leads.items()):
        y, lead = 40 + ROW * index + ROW // 2, median(values)
        colour = "#0f8b7e" if lead >= target else "#4356d6" if lead >= 1 else "#d1495b"
        parts += [
            f'<text x="10" y="{y + 4}">{escape(title)}</text>',
            f'<path d="M{x(1)} {y}H{x(lead)}" stroke="{colour}" stroke-width="16"/>',
            f'<path d="M{x(min(values))} {y}H{x(max(values))}M{x(target)} {y - 11}v22" stroke="#111"/>',
            f'<text x="{WIDTH - 10}" y="{y + 4}" text-anchor="end">{lead:.2f}</text>',
        ]
    file.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 26}" '
        'font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
