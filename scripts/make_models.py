"""Write the sample models in models/. They are seeded, so each run gives the same files."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, numpy_helper, parser

Weights = dict[str, NDArray[Any]]


def weight(rng: np.random.Generator, *shape: int, scale: float = 0.3) -> NDArray[np.float32]:
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def build(name: str, opset: int, graph: str, weights: Weights) -> ModelProto:
    header = f'<ir_version: 8, opset_import: ["": {opset}], producer_name: "onnxfold samples">'
    model = parser.parse_model(f"{header} {name} {graph}")
    model.graph.initializer.extend(numpy_helper.from_array(array, key) for key, array in weights.items())
    for node in model.graph.node:
        node.name = next(output for output in node.output if output) + "_node"
    onnx.checker.check_model(model, full_check=True)
    return model


def cnn_batchnorm(rng: np.random.Generator) -> ModelProto:
    """An image classifier as a tracing exporter leaves it."""
    weights: Weights = {"dense": weight(rng, 16, 10), "dense_bias": weight(rng, 10)}
    layers = ""
    for index, (before, after) in enumerate([(3, 8), (8, 16), (16, 16)]):
        weights[f"filters{index}"] = weight(rng, after, before, 3, 3, scale=0.2)
        weights |= {f"{part}{index}": weight(rng, after) for part in ("beta", "mean")}
        weights |= {f"{part}{index}": 1 + weight(rng, after, scale=0.1) for part in ("gamma", "var")}
        layers += f"""
            padded{index} = Pad(features{index}, border)
            conv{index} = Conv<strides=[2,2]>(padded{index}, filters{index})
            norm{index} = BatchNormalization(conv{index}, gamma{index}, beta{index}, mean{index}, var{index})
            features{index + 1} = Relu(norm{index})"""
    graph = f"""(float[batch,3,32,32] image) => (float[batch,10] logits)
        <int64[8] border = {{0,0,1,1,0,0,1,1}}, int64 first = {{0}}, int64[1] front = {{0}},
         int64[1] rest = {{-1}}> {{
        features0 = Identity(image) {layers}
        pooled = GlobalAveragePool(features3)
        dims = Shape(pooled)
        count = Gather(dims, first)
        counts = Unsqueeze(count, front)
        flat_shape = Concat<axis=0>(counts, rest)
        flat = Reshape(pooled, flat_shape)
        kept = Dropout(flat)
        product = MatMul(kept, dense)
        logits = Add(product, dense_bias) }}"""
    return build("cnn_batchnorm", 17, graph, weights)


def gru(rng: np.random.Generator) -> ModelProto:
    """A bidirectional GRU over six steps, and a classifier on its last states."""
    weights = {"w": weight(rng, 2, 48, 8), "r": weight(rng, 2, 48, 16), "b": weight(rng, 2, 96)}
    weights |= {"dense": weight(rng, 4, 32), "dense_bias": weight(rng, 4)}
    graph = """(float[batch,6,8] frames) => (float[batch,4] scores) {
        steps = Transpose<perm=[1,0,2]>(frames)
        every, states = GRU<hidden_size=16, direction="bidirectional", linear_before_reset=1>(steps, w, r, b)
        by_row = Transpose<perm=[1,0,2]>(states)
        flat = Flatten(by_row)
        matrix = Transpose(dense)
        product = MatMul(flat, matrix)
        scores = Add(product, dense_bias) }"""
    return build("gru", 17, graph, weights)


def qdq(rng: np.random.Generator) -> ModelProto:
    """A convolution with int8 weights for each channel, between Q/DQ pairs."""
    scales = np.abs(weight(rng, 8, scale=0.001)) + np.float32(0.002)
    weights: Weights = {
        "filters": rng.integers(-127, 128, (8, 3, 3, 3)).astype(np.int8),
        "filter_scales": scales,
        "filter_zeros": np.zeros(8, np.int8),
        "bias": rng.integers(-2000, 2000, 8).astype(np.int32),
        "bias_scales": scales * np.float32(0.03),
    }
    graph = """(float[batch,3,16,16] image) => (float[batch,8,16,16] features)
        <float in_scale = {0.03}, uint8 in_zero = {128}, float out_scale = {0.02}, uint8 out_zero = {0}> {
        in_q = QuantizeLinear(image, in_scale, in_zero)
        in_dq = DequantizeLinear(in_q, in_scale, in_zero)
        filters_dq = DequantizeLinear<axis=0>(filters, filter_scales, filter_zeros)
        bias_dq = DequantizeLinear<axis=0>(bias, bias_scales)
        conv = Conv<pads=[1,1,1,1]>(in_dq, filters_dq, bias_dq)
        active = Relu(conv)
        out_q = QuantizeLinear(active, out_scale, out_zero)
        features = DequantizeLinear(out_q, out_scale, out_zero) }"""
    return build("qdq", 17, graph, weights)


def transformer_block(rng: np.random.Generator) -> ModelProto:
    """Attention and a feed-forward layer on a dynamic batch and sequence, with norms spelt out."""
    weights: Weights = {}

    def linear(x: str, y: str, rows: int = 32, columns: int = 32) -> str:
        weights[f"{y}_w"], weights[f"{y}_b"] = weight(rng, rows, columns, scale=0.18), weight(rng, columns)
        return f"{y}_product = MatMul({x}, {y}_w) {y} = Add({y}_product, {y}_b)"

    def reshape(x: str, y: str, tail: str) -> str:
        dims = "".join(
            f"{y}_shape{i} = Shape({x}) {y}_dim{i} = Gather({y}_shape{i}, axis{i}) "
            f"{y}_part{i} = Unsqueeze({y}_dim{i}, front) "
            for i in (0, 1)
        )
        return f"{dims} {y}_to = Concat<axis=0>({y}_part0, {y}_part1, {tail}) {y} = Reshape({x}, {y}_to)"

    def norm(x: str, y: str) -> str:
        weights[f"{y}_gain"], weights[f"{y}_bias"] = 1 + weight(rng, 32, scale=0.1), weight(rng, 32)
        return f"""{y}_mean = ReduceMean<axes=[-1]>({x}) {y}_centred = Sub({x}, {y}_mean)
            {y}_squares = Pow({y}_centred, two) {y}_variance = ReduceMean<axes=[-1]>({y}_squares)
            {y}_safe = Add({y}_variance, epsilon) {y}_deviation = Sqrt({y}_safe)
            {y}_unit = Div({y}_centred, {y}_deviation) {y}_scaled = Mul({y}_unit, {y}_gain)
            {y} = Add({y}_scaled, {y}_bias)"""

    heads = " ".join(
        f"{linear('normed', part)} {reshape(part, f'{part}_split', 'head_dims')} "
        f"{part}_heads = Transpose<perm=[0,2,1,3]>({part}_split)"
        for part in "qkv"
    )
    graph = f"""(float[batch,sequence,32] x) => (float[batch,sequence,32] y)
        <int64 axis0 = {{0}}, int64 axis1 = {{1}}, int64[1] front = {{0}}, int64[2] head_dims = {{4,8}},
         int64[1] width = {{32}}, float two = {{2}}, float epsilon = {{1e-5}}, float head_size = {{8}}> {{
        {norm("x", "normed")} {heads}
        keys = Transpose<perm=[0,1,3,2]>(k_heads)
        products = MatMul(q_heads, keys)
        root = Sqrt(head_size)
        scores = Div(products, root)
        shares = Softmax<axis=-1>(scores)
        mixed = MatMul(shares, v_heads)
        by_token = Transpose<perm=[0,2,1,3]>(mixed)
        {reshape("by_token", "merged", "width")} {linear("merged", "attended")}
        residual = Add(x, attended)
        {norm("residual", "renormed")} {linear("renormed", "wide", 32, 64)}
        active = Relu(wide)
        {linear("active", "narrow", 64, 32)}
        y = Add(residual, narrow) }}"""
    return build("transformer_block", 17, graph, weights)


SAMPLES: list[Callable[[np.random.Generator], ModelProto]] = [cnn_batchnorm, gru, qdq, transformer_block]


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent.parent / "models")
    folder = cli.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for make in SAMPLES:
        onnx.save(make(np.random.default_rng(0)), folder / f"{make.__name__}.onnx")


if __name__ == "__main__":
    main()
