"""Draws the results as an SVG that follows the reader's light or dark theme."""

from html import escape
from itertools import groupby

from .report import BEST, Cell, mean_speedup, peers_of

NAMES = {
    "moed": "moed",
    "ik": "ik_llama.cpp",
    "ggml": "ggml",
    "torch": "PyTorch",
    "onnx": "ONNX Runtime",
}
WIDTH, MARGIN, HEADER, COLUMNS = 900, 28, 128, 3
PANEL_GAP, PANEL_HEIGHT, BAR_HEIGHT = 26, 186, 104
PANEL_WIDTH = (WIDTH - 2 * MARGIN - (COLUMNS - 1) * PANEL_GAP) / COLUMNS

STYLE = """
text { font: 12px system-ui, -apple-system, "Segoe UI", sans-serif; fill: #59636e }
.title { font-size: 19px } .name { font-size: 13px } .title, .name, .ratio { font-weight: 600 }
.title, .name, .ratio { fill: #1f2328 } .ratio, .tick { text-anchor: middle }
.page { fill: #fff; stroke: #d1d9e0 } .axis { stroke: #d1d9e0 }
.moed { fill: #e8590c } .ik { fill: #3b6ea5 } .ggml { fill: #8fb4d9 }
.torch { fill: #9c8cc9 } .onnx { fill: #6fb3a8 }
@media (prefers-color-scheme: dark) {
  text { fill: #9198a1 } .title, .name, .ratio { fill: #f0f6fc }
  .page { fill: #0d1117; stroke: #3d444d } .axis { stroke: #3d444d }
  .moed { fill: #ff8a3d } .ik { fill: #6ea8e6 } .ggml { fill: #3a5f88 }
  .torch { fill: #8878b8 } .onnx { fill: #4a9488 }
}
"""


def text(x: float, y: float, content: str, kind: str = "note") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{kind}">{escape(content)}</text>'


def box(x: float, y: float, width: float, height: float, kind: str, radius: int = 2) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}" rx="{radius}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} class="{kind}"/>'


def times(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def legend(cells: list[Cell]) -> list[str]:
    engines = ["moed", *peers_of(cells)]
    parts = []
    for place, engine in enumerate(engines):
        x = MARGIN + place * (WIDTH - 2 * MARGIN) / len(NAMES)
        mean = mean_speedup(cells, engine)
        note = f"moed is {times(mean)} as fast" if mean else "geometric means:"
        parts += [
            box(x, 81, 11, 11, engine),
            text(x + 17, 91, NAMES[engine], "name"),
            text(x + 17, 107, note),
        ]
    return parts


def bars(cell: Cell, middle: float, floor: float, room: float) -> list[str]:
    step = min(13, room / (len(cell.ms) + 1))
    left, fastest = middle - step * len(cell.ms) / 2, min(cell.ms.values())
    parts = []
    for place, (engine, ms) in enumerate(cell.ms.items()):
        height = BAR_HEIGHT * fastest / ms
        parts.append(box(left + place * step, floor - height, step - 2, height, engine))
    if speedup := cell.speedup(BEST):
        parts.append(text(middle, floor - BAR_HEIGHT - 7, times(speedup), "ratio"))
    label = f"{cell.tokens} token" if cell.tokens == 1 else str(cell.tokens)
    return [*parts, text(middle, floor + 16, label, "tick")]


def panel(cells: list[Cell], place: int) -> list[str]:
    x = MARGIN + place % COLUMNS * (PANEL_WIDTH + PANEL_GAP)
    y = HEADER + place // COLUMNS * PANEL_HEIGHT
    floor, room = y + 48 + BAR_HEIGHT, PANEL_WIDTH / len(cells)
    parts = [text(x, y + 18, f"{cells[0].shape}, {cells[0].format}", "name")]
    for i, cell in enumerate(cells):
        parts += bars(cell, x + (i + 0.5) * room, floor, room)
    return [*parts, f'<path d="M{x:.1f} {floor}h{PANEL_WIDTH:.1f}" class="axis"/>']


def draw(cells: list[Cell], machine: str) -> str:
    panels = [list(group) for _, group in groupby(cells, lambda cell: (cell.shape, cell.format))]
    height = HEADER + -(-len(panels) // COLUMNS) * PANEL_HEIGHT + 6
    title = "Speed of one mixture-of-experts layer"
    note = f"Taller is faster. Figures are moed's speed over the best peer's. {machine}."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img">',
            f"<title>{title}</title><style>{STYLE}</style>",
            box(0.5, 0.5, WIDTH - 1, height - 1, "page", 8),
            text(MARGIN, 40, title, "title"),
            text(MARGIN, 60, note),
            *legend(cells),
            *(part for place, group in enumerate(panels) for part in panel(group, place)),
            "</svg>\n",
        ]
    )
