"""A pair of bars for each figure that has a target and a peer."""

from collections.abc import Iterable
from html import escape

from benchmark.figures import Figure, rounded

WIDTH, LONGEST_BAR, PAIR_HEIGHT = 640, 440, 68


def draw(figures: Iterable[Figure]) -> str:
    parts, top = [], 10
    for figure in figures:
        if figure.peer and figure.target:
            parts.append(
                f'<text x="10" y="{top + 12}" font-weight="bold">{escape(figure.name.replace("`", ""))}</text>'
            )
            for y, who, value, colour in ((18, "ours", figure.ours, "#1f6feb"), (38, "peer", figure.peer, "#8c959f")):
                length = round(LONGEST_BAR * value / max(figure.ours, figure.peer))
                parts += [
                    f'<text x="10" y="{top + y + 13}">{who}</text>',
                    f'<rect x="50" y="{top + y}" width="{length}" height="16" fill="{colour}"/>',
                    f'<text x="{56 + length}" y="{top + y + 13}">{rounded(value)} {escape(figure.unit)}</text>',
                ]
            top += PAIR_HEIGHT
    frame = f'width="{WIDTH}" height="{top}" font-family="sans-serif" font-size="13"'
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', paper, *parts, "</svg>\n"])
