"""Fuzz the model reader and writer against protobuf: the same model or a clean refusal.

    python -m scripts.fuzz_wire --seconds 600 [--seed 0] [MODEL.onnx ...]

Each case re-encodes or damages a seed model, and follows from its number alone.
"""

from __future__ import annotations

import argparse
import faulthandler
import random
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnxfold.errors import ModelError
from onnxfold.io import StagedOutput, export_proto, load_model, weightless_proto, wire
from onnxfold.ir import Model

HANG_SECONDS = 60
AWKWARD_NUMBERS = [0, 1, 2, 4, 5, 8, 10, 99, 127, 128, 1024, 2**31 - 1, 2**31, 2**32 + 1, 2**63, 2**64 - 1]
GROUP = b"\xbb\x3e\x08\x01\xbc\x3e"


def seed_model() -> bytes:
    """Return a small model with payloads just large enough to lift, in each encoding and place."""
    numbers = np.arange(-130, 130)

    def tensors(prefix: str) -> list[TensorProto]:
        kinds = [TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT16, TensorProto.INT64]
        typed = [helper.make_tensor(f"{prefix}{kind}", kind, [2, 130], numbers.tolist()) for kind in kinds]
        return [numpy_helper.from_array(numbers.astype(np.float32), f"{prefix}raw"), *typed]

    def value(name: str) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"])

    raw, typed, *_ = tensors("c")
    inner = [helper.make_node("Constant", [], ["k"], value=typed), helper.make_node("Add", ["x", "k"], ["r"])]
    body = helper.make_graph(inner, "body", [], [value("r")], tensors("b")[::4])
    nodes = [
        helper.make_node("Constant", [], ["c"], value=raw),
        helper.make_node("If", ["x"], ["i"], then_branch=body, else_branch=body),
        helper.make_node("Twice", ["i"], ["y"], domain="local", bodies=[body], extras=[raw]),
    ]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    twice = helper.make_function("local", "Twice", ["x"], ["r"], inner, opsets)
    graph = helper.make_graph(nodes, "main", [value("x")], [value("y")], tensors("w"))
    return bytes(helper.make_model(graph, opset_imports=opsets, functions=[twice]).SerializeToString())


def split_fields(message: bytes) -> list[wire.Field]:
    """Return the fields of a message, or none if the bytes are something else."""
    fields: list[wire.Field] = []
    try:
        while (position := fields[-1].end if fields else 0) < len(message):
            fields.append(wire.read_field(message, position))
    except (wire.WireError, wire.UnusualEncodingError):
        return []
    return fields if position == len(message) else []


def damage(data: bytes, rng: random.Random) -> bytes:
    """Cut, flip, insert or drop bytes, mostly near an end, where the headers are."""
    offset = min(int(rng.expovariate(0.1)), len(data))
    at = rng.choice([offset, len(data) - offset, rng.randint(0, len(data))])
    noise = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\0", b"\x80", b"\xff" * 11, b""])
    return data[:at] + noise + data[at + rng.choice([0, 1, 1, 1, 4, len(data)]) :]


def padded(value: int, extra: int) -> bytes:
    encoded = wire.encode_varint(value)
    return encoded[:-1] + bytes([encoded[-1] | 0x80]) + b"\x80" * (extra - 1) + b"\0" if extra else encoded


def mutate(message: bytes, rng: random.Random) -> bytes:
    """Change one field, at some depth, keeping the lengths of the messages around it right."""
    fields = split_fields(message)
    if not fields or rng.random() < 0.04:
        return damage(message, rng)
    field = rng.choices(fields, [(f.end - f.start) ** 0.4 for f in fields])[0]
    before, after = message[: field.start], message[field.end :]
    whole, body = message[field.start : field.end], message[field.body : field.end]
    tag = field.number << 3 | field.kind

    def wrapped(content: bytes, number: int = field.number) -> bytes:
        return wire.field_header(number, len(content)) + content

    if field.kind == wire.BYTES and rng.random() < 0.8:
        return before + wrapped(mutate(body, rng)) + after
    choices = [b"", whole * 2, GROUP + whole, whole + GROUP, wrapped(body, rng.randint(1, 26))]
    if field.kind == wire.VARINT:
        choices += [wire.encode_varint(tag) + padded(rng.choice(AWKWARD_NUMBERS), rng.randint(0, 1))] * 3
    if field.kind == wire.BYTES:
        cut = rng.choice([f.start for f in split_fields(body)] or [len(body) // 16 * 8])
        choices += [wrapped(body[:cut]) + wrapped(body[cut:])] * 2
        choices.append(padded(tag, rng.randint(0, 5)) + padded(len(body), rng.randint(0, 5)) + body)
    changed = rng.choice([whole, *choices])
    return rng.choice([before + changed + after, changed + before + after, before + after + changed])


def make_case(seeds: Sequence[bytes], number: int) -> bytes:
    rng = random.Random(number)
    data = rng.choice(seeds)
    for _ in range(rng.choice([1, 1, 2, 4])):
        data = mutate(data, rng)
    return data


def constants(model: Model) -> list[tuple[str, bytes]]:
    values = [value for graph in model.graph.graphs() for value in graph.values()]
    return [(value.name, value.const.digest) for value in values if value.const is not None]


def check_case(data: bytes, folder: Path) -> str:
    """Compare reading a file through the wire walk with handing it whole to protobuf."""
    path = folder / "case.onnx"
    path.write_bytes(data)
    try:
        expected = load_model(ModelProto.FromString(data))
    except (DecodeError, ModelError):
        expected = None
    try:
        model = load_model(path)
    except ModelError as error:
        assert str(error).isprintable(), "the refusal is not one plain line"
        assert expected is None, f"refused a good model: {error}"
        return "refused"
    assert expected is not None, "accepted a bad model"
    wanted = export_proto(expected).SerializeToString()
    assert export_proto(model).SerializeToString() == wanted, "read another model"
    assert constants(model) == constants(expected), "read other weights"
    with StagedOutput(model, folder / "out.onnx") as staged:
        written = ModelProto.FromString(staged.path.read_bytes())
        assert written.SerializeToString() == wanted, "wrote another model"
    with StagedOutput(model, folder / "out.onnx", "external") as staged:
        assert constants(load_model(staged.path)) == constants(expected), "wrote other weights"
    weightless_proto(path)
    return "same"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, help="further seeds, without external data")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first case")
    args = parser.parse_args()
    seeds = [seed_model(), *(path.read_bytes() for path in args.models)]
    outcomes: Counter[str] = Counter()
    deadline = time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as folder:
        for number in count(args.seed):
            if time.monotonic() > deadline:
                break
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            try:
                outcomes[check_case(make_case(seeds, number), Path(folder))] += 1
            except Exception as error:
                outcomes["failed"] += 1
                print(f"case {number}: {error!r}")
    print(", ".join(f"{total:,} {outcome}" for outcome, total in outcomes.most_common()))
    raise SystemExit(outcomes["failed"] > 0)


if __name__ == "__main__":
    main()
