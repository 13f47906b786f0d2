"""Draws the benchmark's speedups: `python -m tests.benchmarks.chart figures.json... > docs/performance.svg`."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import typer

LABEL_WIDTH = 150
PLOT_WIDTH = 560
ROW_HEIGHT = 19
MIN_SPEEDUP = 0.5
MAX_SPEEDUP = 32


def to_x_coordinate(speedup):
    clamped_speedup = min(max(speedup, MIN_SPEEDUP), MAX_SPEEDUP)
    return round(LABEL_WIDTH + PLOT_WIDTH * math.log(clamped_speedup / MIN_SPEEDUP, MAX_SPEEDUP / MIN_SPEEDUP), 1)


def add_element(svg, tag, text=None, **attributes):
    svg_attributes = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    ElementTree.SubElement(svg, tag, svg_attributes).text = text


def draw_grid(svg, bottom):
    for exponent in range(round(math.log2(MAX_SPEEDUP / MIN_SPEEDUP)) + 1):
        tick = MIN_SPEEDUP * 2**exponent
        x = to_x_coordinate(tick)
        add_element(svg, "line", x1=x, x2=x, y1=1.5 * ROW_HEIGHT, y2=bottom, stroke="#444" if tick == 1 else "#ddd")
        add_element(svg, "text", f"{tick:g}×", x=x, y=bottom + ROW_HEIGHT - 4, text_anchor="middle")


def draw_bar(svg, top, name, speedup):
    left, right = sorted([to_x_coordinate(1), to_x_coordinate(speedup)])
    color = "#2b6cb0" if speedup >= 1 else "#c53030"
    add_element(svg, "text", name, x=LABEL_WIDTH - 6, y=top + 9, text_anchor="end")
    add_element(svg, "rect", x=left, y=top - 2, width=round(right - left, 1), height=ROW_HEIGHT - 5, fill=color)
    add_element(svg, "text", f"{speedup:.2f}", x=right + 4, y=top + 9)


def main(summary_paths: list[Path]):
    """Each bar starts at the speed of the faster baseline, on a logarithmic scale."""
    speedups = {}
    for path in summary_paths:
        speedups |= {name: case["ratio"] for name, case in json.loads(path.read_text())["cases"].items()}
    bottom = ROW_HEIGHT * (len(speedups) + 2)
    size = {"width": str(LABEL_WIDTH + PLOT_WIDTH + 40), "height": str(bottom + ROW_HEIGHT + 8)}
    svg = ElementTree.Element("svg", size | {"xmlns": "http://www.w3.org/2000/svg", "style": "font: 12px sans-serif"})
    add_element(svg, "rect", fill="white", **size)
    title = "Speed over the faster of onnxruntime and OpenVINO"
    add_element(svg, "text", title, x=LABEL_WIDTH, y=ROW_HEIGHT, font_weight="bold")
    draw_grid(svg, bottom)
    for row, (name, speedup) in enumerate(speedups.items(), 2):
        draw_bar(svg, row * ROW_HEIGHT, name, speedup)
    ElementTree.indent(svg)
    typer.echo(ElementTree.tostring(svg, "unicode"))


if __name__ == "__main__":
    typer.run(main)
