import numpy as np
import onnx
import pytest

from tests.passes.lower.lacking import lowered, why_left
from tests.support import check, normal, parse, rewritten, run

BOTH = "ScatterND,ScatterElements"
REDUCTIONS = ["none", "add", "mul", "max", "min"]


def scatter(op, feed, constant, dynamic, opset=18):
    def typed(name):
        array = feed[name]
        is_fixed = [
            not dynamic or (name == "i" and axis == array.ndim - 1 and "ND" in op)
            for axis in range(array.ndim)
        ]
        dims = ",".join(
            str(size) if fixed else "?" for size, fixed in zip(array.shape, is_fixed, strict=True)
        )
        return f"{'float' if array.dtype.kind == 'f' else array.dtype}" + (f"[{dims}]" if dims else "")

    inputs = ", ".join(f"{typed(name)} {name}" for name in ("xu" if constant else "xiu"))
    text = f"({inputs}) => ({typed('x')} y) {{ y = {op}(x, i, u) }}"
    return parse(text, {"i": feed["i"]} if constant else {}, opset=opset)


def fed(feed, constant):
    return {name: array for name, array in feed.items() if not (constant and name == "i")}


def rows(indices, shape=(4, 3, 2)):
    indices = np.array(indices, np.int64)
    updates = normal(*indices.shape[:-1], *shape[indices.shape[-1] :], seed=1)
    return {"x": normal(*shape), "i": indices, "u": updates}


def with_inf(feed):
    updates = feed["u"].copy()
    updates.flat[:1] = np.inf
    return feed | {"u": updates}


FORMS = [(True, False), (False, False), (False, True)]


@pytest.mark.parametrize(("constant", "dynamic"), [*FORMS, (True, True)])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("lacks", ["ScatterND", BOTH])
@pytest.mark.parametrize(
    "indices", [[[3], [-1], [0], [3]], [[[1, 2], [-3, -1]], [[0, 0], [2, 1]]], [1, 0, -1]]
)
def test_rows(indices, lacks, reduction, constant, dynamic):
    feed = rows(indices)
    feeds = [feed, with_inf(feed)]
    if dynamic:
        feeds += [rows(indices, (6, 5, 0 if feed["i"].shape[-1] < 3 else 2))]
    if dynamic and not constant and feed["i"].ndim > 1:
        feeds += [rows(feed["i"][:0]), rows(feed["i"][:0], (0, 3, 2))]
    model = scatter(f'ScatterND<reduction="{reduction}">', feed, constant, dynamic)
    result = lowered(model, lacks, [fed(each, constant) for each in feeds])
    if constant and not dynamic:
        assert not {"ScatterElements", "Equal", "TopK"} & set(result.ops)


@pytest.mark.parametrize(("constant", "dynamic"), FORMS)
@pytest.mark.parametrize("reduction", ["none", "add", "max"])
@pytest.mark.parametrize("lacks", ["ScatterElements", BOTH])
@pytest.mark.parametrize(("axis", "shape"), [(1, (4, 5, 2)), (0, (3, 2, 1)), (-1, (4, 3, 1))])
def test_elements(axis, shape, lacks, reduction, constant, dynamic):
    x = normal(4, 3, 2)
    indices = np.random.default_rng(0).integers(-x.shape[axis], x.shape[axis], shape, np.int32)
    feed = {"x": x, "i": indices, "u": normal(*shape, seed=1)}
    feeds = [feed, with_inf(feed)]
    if dynamic:
        feeds += [
            feed | {"i": indices[:0], "u": feed["u"][:0]},
            feed | {"i": indices[:, :0], "u": feed["u"][:, :0]},
        ]
    model = scatter(f'ScatterElements<axis={axis}, reduction="{reduction}">', feed, constant, dynamic)
    lowered(model, lacks, [fed(each, constant) for each in feeds])


def test_nan_stays_in_its_place():
    feed = rows([[3], [1]])
    feed["u"][0] = feed["x"][0] = feed["x"][1] = np.nan
    for reduction in ("none", "add"):
        lowered(scatter(f'ScatterND<reduction="{reduction}">', feed, False, False), BOTH, [feed])


@pytest.mark.parametrize(
    ("dynamic", "lacks", "op"), [(False, "", "Equal"), (True, "", "TopK"), (True, ",TopK", "ReduceMax")]
)
def test_many_places_are_sorted_and_few_compared(dynamic, lacks, op):
    feed = rows([[3], [-1], [0]])
    result = lowered(scatter("ScatterND", feed, False, dynamic), BOTH + lacks, [feed])
    assert op in result.ops
    assert ("TopK" in result.ops) == (op == "TopK")


@pytest.mark.parametrize(("opset", "reduction"), [(15, "add"), (16, "max"), (10, "none"), (9, "none")])
def test_older_opsets(opset, reduction):
    feed = rows([[3, 0], [-1, 0], [0, 1]])
    check(scatter(f'ScatterND<reduction="{reduction}">', feed, False, False), feeds=[feed], opset=opset)


def test_alternate_columns_take_one_small_table():
    indices = np.stack(np.meshgrid(range(2), range(5), [0, 2, 4], indexing="ij"), -1)
    feed = rows(indices, (2, 5, 6))
    result = lowered(scatter("ScatterND", feed, True, False), "ScatterND", [fed(feed, True)])
    assert result.ops == ["Concat", "Gather"]
    assert [tensor.dims for tensor in result.model.graph.initializer] == [[6]]


def test_strides_on_two_axes():
    feed = rows(np.stack(np.meshgrid([3, 1], range(3), [0, 2, 4], indexing="ij"), -1), (4, 3, 6))
    lowered(scatter('ScatterND<reduction="add">', feed, True, False), BOTH, [fed(feed, True)])


def test_what_stays():
    feed = rows([[3], [0]])
    assert "lacks" in why_left(scatter("ScatterND", feed, False, False), BOTH + ",Equal")
    huge = parse(
        """(float[10000] x, int64[10000,1] i, float[10000] u) => (float[10000] y)
        { y = ScatterND<reduction="add">(x, i, u) }"""
    )
    assert "ScatterND" in [skip.operator for skip in rewritten(huge, deny=BOTH).log.skips]


@pytest.mark.skipif(not onnx.defs.has("TensorScatter"), reason="it came with opset 24")
@pytest.mark.parametrize(("mode", "starts"), [("linear", [1, 3]), ("circular", [4, 8])])
def test_a_cache_update(mode, starts):
    model = parse(
        f"""(float[b,2,5,3] x, float[b,2,s,3] u, int64[b] i) => (float[b,2,5,3] y)
        {{ y = TensorScatter<mode="{mode}">(x, u, i) }}""",
        opset=24,
    )
    feed = {"x": normal(2, 2, 5, 3), "u": normal(2, 2, 2, 3), "i": np.array(starts)}
    want = feed["x"].copy()
    for sample, start in enumerate(starts):
        want[sample][:, (start + np.arange(2)) % 5] = feed["u"][sample]
    for settings in ({"opset": 18}, {"opset": 18, "deny": BOTH}):
        np.testing.assert_array_equal(run(rewritten(model, **settings).model, feed)[0], want)
