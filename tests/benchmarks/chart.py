"""Bars of Feedsite beside its peers. Each group has its own scale."""

from html import escape

WIDTH, LEFT, RIGHT, ROW = 760, 200, 90, 20
STYLE = (
    "text { font: 13px sans-serif; fill: #24292f } .title { font-weight: bold }"
    " rect { fill: #aab4be } .ours { fill: #2a6f97 } .paper { fill: white }"
)


class Chart:
    def __init__(self):
        self.groups = {}

    def add(self, title, values, unit):
        self.groups[title] = values, unit

    def draw(self, path):
        parts, y = [], 4
        for title, (values, unit) in self.groups.items():
            y += ROW
            parts.append(f'<text class="title" x="10" y="{y}">{escape(title)}</text>')
            for name, value in values.items():
                y += ROW
                length = max(1, round((WIDTH - LEFT - RIGHT) * value / max(values.values())))
                kind = "ours" if name.startswith("Feedsite") else "peer"
                parts += [
                    f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                    f'<rect class="{kind}" x="{LEFT}" y="{y - 12}" width="{length}" height="15"/>',
                    f'<text x="{LEFT + length + 6}" y="{y}">{unit.format(value)}</text>',
                ]
            y += ROW // 2
        size = f'width="{WIDTH}" height="{y + 4}"'
        start = f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{STYLE}</style>'
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join([start, f'<rect class="paper" {size}/>', *parts, "</svg>\n"]))
        return path
