"""Redraw the pictures in docs/lowering.md from real rewrites.

    python -m scripts.draw_lowerings

Each picture is a Mermaid block after a line `<!-- picture: NAME -->`.
"""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

import onnxfold

PAGE = Path(__file__).parent.parent / "docs" / "lowering.md"
_BATCHNORM = "(float[n,8,20] x) => (float[n,8,20] y) { y = BatchNormalization(x, v8, v8, v8, v8) }"
EXAMPLES = {
    "unroll-rnn": """(float[1,n,4] x, float[1,n,8] h0) => (float[1,n,8] h)
        { y, h = GRU<hidden_size=8, linear_before_reset=1>(x, v1x24x4, v1x24x8, v1x48, "", h0) }""",
    "lower-qdq": """(float[n] x) => (float[n] y) <float scale = {0.05}, uint8 zero = {128}>
        { q = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(q, scale, zero) }""",
    "lower-batchnorm": _BATCHNORM,
    "batchnorm-to-conv": _BATCHNORM,
    "batchnorm-4d": _BATCHNORM,
    "matmul-to-conv": """(float[n,16,4] x) => (float[n,16,4] y)
        { a = MatMul(x, v4x8)  b = Add(a, v8)  c = Relu(b)  d = MatMul(c, v8x4)  y = Add(d, v4) }""",
    "lower-functions": "(float[n] x) => (float[n] y) { y = Mish(x) }",
}


def example(text: str) -> onnx.ModelProto:
    """Parse a graph. A name such as `v4x8` stands for random weights of that shape."""
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> example {text}')
    for name in dict.fromkeys(re.findall(r"\bv\d[\dx]*", text)):
        values = np.random.default_rng(0).uniform(0.5, 1.5, [int(size) for size in name[1:].split("x")])
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    return model


def drawn(graph: onnx.GraphProto, title: str) -> list[str]:
    """Return a Mermaid subgraph of the inputs, nodes and outputs, without the constants."""
    key, lines = title[0], [f"  subgraph {title}", "    direction LR"]
    sources: dict[str, str] = {}
    for info in graph.input:
        sources[info.name] = f"{key}_{info.name}"
        lines.append(f"    {key}_{info.name}([{info.name}])")
    for index, node in enumerate(graph.node):
        feeders = " & ".join(dict.fromkeys(sources[name] for name in node.input if name in sources))
        lines.append(f"    {feeders} --> {key}{index}[{node.op_type}]")
        sources |= dict.fromkeys(filter(None, node.output), f"{key}{index}")
    lines += [f"    {sources[info.name]} --> {key}_{info.name}([{info.name}])" for info in graph.output]
    return [*lines, "  end"]


def picture(name: str) -> str:
    before = example(EXAMPLES[name])
    after = onnxfold.optimize(before, enable=[name], verify=False).model
    lines = [
        "flowchart TB",
        *drawn(before.graph, "before"),
        *drawn(after.graph, "after"),
        "  before ~~~ after",
    ]
    return "\n".join([f"<!-- picture: {name} -->", "```mermaid", *lines, "```"])


def redrawn(page: str) -> str:
    return re.sub(r"<!-- picture: (\S+) -->(\n```mermaid.*?```)?", lambda m: picture(m[1]), page, flags=re.S)


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
