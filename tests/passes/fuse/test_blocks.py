import numpy as np
import pytest

from tests.support import ORT_ONLY, check, make_feed, normal, parse

PASSES = ["remove-no-ops", "fuse-pixel-shuffle"]


@pytest.mark.parametrize(
    ("split", "perm", "result", "op"),
    [
        ([0, 2, 2, 2, 4, 6], "0,1,4,2,5,3", [0, 2, 8, 12], "DepthToSpace"),
        ([0, 2, 2, 2, 4, 6], "0,3,4,1,5,2", [0, 2, 8, 12], "DepthToSpace"),
        ([0, 8, 2, 2, 3, 2], "0,3,5,1,2,4", [0, 32, 2, 3], "SpaceToDepth"),
        ([0, 8, 2, 2, 3, 2], "0,1,3,5,2,4", [0, 32, 2, 3], None),
        ([0, 2, 2, 2, 4, 6], "0,1,4,3,5,2", [0, 2, 8, 12], None),
        ([0, 2, 2, 2, 4, 6], "0,1,4,2,5,3", [0, 2, 12, 8], None),
    ],
)
def test_shuffles(split, perm, result, op):
    model = parse(
        f"""(float[N,8,4,6] x) => (float[N,?,?,?] y) {{
        r = Reshape(x, split) t = Transpose<perm=[{perm}]>(r) y = Reshape(t, result) }}""",
        {"split": np.array(split), "result": np.array(result)},
    )
    ops = check(
        model, only=PASSES, feeds=[make_feed(model, N=n) for n in (0, 2)], rtol=0, target=ORT_ONLY
    ).ops
    assert ops == ([op] if op else ["Reshape", "Transpose", "Reshape"])


@pytest.mark.parametrize(
    ("order", "after", "ops"),
    [
        ("a, b, c, d", "Relu(j)", ["SpaceToDepth", "Relu"]),
        ("a, c, b, d", "Relu(j)", ["SpaceToDepth", "Gather", "Relu"]),
        ("d, a, c, b", "Conv(j, w)", ["Conv"]),
        ("a, b, c, c", "Relu(j)", ["Slice", "Slice", "Slice", "Concat", "Relu"]),
    ],
)
def test_strided_slices(order, after, ops):
    starts = {"a": [0, 0], "b": [0, 1], "c": [1, 0], "d": [1, 1]}
    slices = " ".join(f"{name} = Slice(x, at_{name}, ends, axes, steps)" for name in starts)
    lists = {f"at_{name}": at for name, at in starts.items()} | {
        "ends": [2**62] * 2,
        "axes": [2, 3],
        "steps": [2, 2],
    }
    model = parse(
        f"(float[1,3,H,W] x) => (float[1,?,?,?] y) {{ {slices} j = Concat<axis=1>({order}) y = {after} }}",
        {name: np.array(value) for name, value in lists.items()} | {"w": normal(2, 12, 1, 1)},
    )
    assert check(model, only=PASSES, feeds=[make_feed(model, H=4, W=6)], target=ORT_ONLY).ops == ops
