"""Draw the few nodes of a rewrite as SVG, in layers from top to bottom."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

from onnxfold.report.formats.markup import UNBROKEN
from onnxfold.report.text import plain

_LETTER = 7.3  # The width of one, in the page's monospace font.
_HEIGHT = 24
_STEP = 52
_GAP = 14
_LABEL_LETTERS = 18
_MAX_INPUTS = 8


@dataclass(eq=False)
class _Box:
    """`kind` is its CSS class. A bend is an invisible box that keeps room for an edge to pass a layer."""

    label: str
    kind: str
    tooltip: str = ""
    sources: list[_Box] = field(default_factory=list)
    layer: int = 0
    x: float = 0.0

    @property
    def width(self) -> float:
        return len(self.label) * _LETTER + 16 if self.kind != "bend" else 2


def draw_rewrite(sample: Mapping[str, Any]) -> tuple[str, str]:
    """Return the drawings of before and after. Both end in the values that were replaced."""
    replaced: Mapping[str, str] = sample["replaced"]
    shapes = {
        name: shape
        for side in ("before", "after")
        for node in sample[side]
        for name, shape in node["shapes"].items()
    }
    constants = [name for node in sample["before"] for name in node["constants"]]
    return (
        _svg(_boxes(sample["before"], {name: name for name in replaced}, constants, shapes)),
        _svg(_boxes(sample["after"], replaced, sample["constants"], shapes)),
    )


def _boxes(
    nodes: Sequence[Mapping[str, Any]],
    results: Mapping[str, str],
    constants: Sequence[str],
    shapes: Mapping[str, str],
) -> list[_Box]:
    boxes: list[_Box] = []
    producers: dict[str, _Box] = {}
    fixed = {*constants, *(name for node in nodes for name in node["constants"])}

    def add(box: _Box) -> _Box:
        box.layer = max((source.layer + 1 for source in box.sources), default=0)
        boxes.append(box)
        return box

    def source(name: str) -> _Box:
        if name in producers:
            return producers[name]
        if name in fixed:  # Each reader gets its own, which saves long edges.
            return add(_Box(f"[{shapes[name]}]" if shapes.get(name) else "const", "constant", name))
        return producers.setdefault(name, add(_value(name, shapes)))

    for node in nodes:
        inputs = [source(name) for name in dict.fromkeys(node["inputs"][:_MAX_INPUTS])]
        box = add(_Box(_short(node["op"], UNBROKEN), "operator", ", ".join(node["outputs"]), inputs))
        producers.update(dict.fromkeys(node["outputs"], box))
    for name, made in list(results.items())[:_MAX_INPUTS]:
        result = _value(name, shapes)
        result.sources = [source(made)]
        add(result)
    return boxes


def _value(name: str, shapes: Mapping[str, str]) -> _Box:
    return _Box(_short(name, _LABEL_LETTERS), "value", f"{name} {shapes.get(name, '')}".strip())


def _short(name: str, letters: int) -> str:
    text = plain(name)
    return text if len(text) <= letters else f"\u2026{text[1 - letters :]}"


def _layers(boxes: list[_Box]) -> list[list[_Box]]:
    """Put each box just above its first reader, and bend the edges that still skip a layer."""
    for box in reversed(boxes):
        box.layer = min((reader.layer - 1 for reader in boxes if box in reader.sources), default=box.layer)
    for box in list(boxes):
        for index, source in enumerate(box.sources):
            for layer in range(source.layer + 1, box.layer):
                box.sources[index] = _Box("", "bend", sources=[box.sources[index]], layer=layer)
                boxes.append(box.sources[index])
    depth = max((box.layer for box in boxes), default=0)
    return [[box for box in boxes if box.layer == layer] for layer in range(depth + 1)]


def _place(layers: list[list[_Box]]) -> None:
    """From the bottom up, each box goes above its readers, in the order in which they read."""
    below: list[_Box] = []
    for layer in reversed(layers):
        wishes = {}
        for box in layer:
            places = [reader.x + reader.sources.index(box) / 100 for reader in below if box in reader.sources]
            wishes[box] = sum(places) / len(places) if places else 0.0
        layer.sort(key=wishes.__getitem__)
        right = float("-inf")
        for box in layer:
            box.x = max(wishes[box], right + _GAP + box.width / 2)
            right = box.x + box.width / 2
        drift = sum(box.x - wishes[box] for box in layer) / max(len(layer), 1)
        for box in layer:
            box.x -= drift
        below = layer


def _svg(boxes: list[_Box]) -> str:
    if not boxes:
        return ""
    layers = _layers(boxes)
    _place(layers)
    left = min(box.x - box.width / 2 for box in boxes) - 2
    width = max(box.x + box.width / 2 for box in boxes) + 2 - left
    height = (len(layers) - 1) * _STEP + _HEIGHT + 4
    edges = " ".join(_edge(source, box) for box in boxes for source in box.sources)
    return (
        f'<svg role="img" width="{width:.0f}" viewBox="{left:.0f} -2 {width:.0f} {height}">'
        f'<path d="{edges}"/>{"".join(_shape(box) for box in boxes if box.kind != "bend")}</svg>'
    )


def _edge(source: _Box, reader: _Box) -> str:
    start, end = source.layer * _STEP + _HEIGHT, reader.layer * _STEP
    middle = (start + end) // 2
    x = reader.x + reader.width * ((reader.sources.index(source) + 1) / (len(reader.sources) + 1) - 0.5)
    curve = f"M{source.x:.0f} {start}C{source.x:.0f} {middle} {x:.0f} {middle} {x:.0f} {end}"
    return curve + (f"v{_HEIGHT}" if reader.kind == "bend" else "m-3-5l3 5 3-5")


def _shape(box: _Box) -> str:
    top = box.layer * _STEP
    return (
        f'<g class="{box.kind}"><title>{escape(plain(box.tooltip))}</title>'
        f'<rect x="{box.x - box.width / 2:.0f}" y="{top}" width="{box.width:.0f}" height="{_HEIGHT}" '
        f'rx="{12 if box.kind == "value" else 4}"/>'
        f'<text x="{box.x:.0f}" y="{top + 16}">{escape(box.label)}</text></g>'
    )
