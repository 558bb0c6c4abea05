import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import check, normal, operators, parse

WEIGHTS = {name: np.float32(v) for name, v in {"two": 2, "eps": 0.01, "zero": 0, "eighth": 0.125}.items()}
WEIGHTS |= {"minus_half": np.float32(-0.5), "last": np.array([-1]), "a1": np.array([1]), "a2": np.array([2])}
WEIGHTS |= {"g": normal(8), "b": normal(8, seed=1), "column": normal(8, 1), "table": normal(8, 8)}
WEIGHTS |= {"rounder": np.float32(12582912)}
WEIGHTS |= {"half_g": normal(8, dtype=np.float16), "space": np.array([2, 3]), "channels": normal(8, 1, 1)}


def standardized(axes="last", spread="last"):
    return f"""m = ReduceMean(x, {axes}) d = Sub(x, m) p = Pow(d, two) v = ReduceMean(p, {spread})
        e = Add(v, eps) r = Sqrt(e) n = Div(d, r) """


ONE_PASS = """s = ReduceSum<keepdims=0>(x, a1) q = Mul(x, x) t = ReduceSum<keepdims=0>(q, a1)
    m = Mul(s, eighth) ms = Mul(t, eighth) mm = Mul(m, m) v = Sub(ms, mm) c = Max(zero, v)
    u = Unsqueeze(c, a1) e = Add(u, eps) r = Sqrt(e) i = Reciprocal(r) k = Mul(i, column)
    mu = Unsqueeze(m, AXIS) d = Sub(x, mu) y = Mul(d, k)"""
RMS = "p = Mul(x, x) v = ReduceMean(p, last) e = Add(v, eps) "


def fused(body, opset=23, shape="N,8,8", inputs="", dtype="float", source=None):
    """Return what the body becomes. Without a `source`, its `x` comes from a layer, and is no raw data."""
    layer = "Conv(bounded, filters)" if shape.count(",") == 3 else "MatMul(bounded, table)"
    start = "" if source else f"bounded = Tanh(raw) x = {layer}"
    text = f"({dtype}[{shape}] {source or 'raw'}{inputs}) => ({dtype}[{shape}] y) {{ {start} {body} }}"
    model = parse(text, WEIGHTS | {"filters": normal(8, 8, 1, 1)}, opset=opset)
    ops = check(model, only=["remove-no-ops", "fuse-normalization", "fuse-reductions"]).ops
    return ops if source else ops[2:]


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        (standardized() + "s = Mul(g, n) y = Add(s, b)", "LayerNormalization"),
        (standardized() + "y = Mul(n, two)", "LayerNormalization"),
        (standardized() + "s = Mul(n, g) y = Add(s, table)", "LayerNormalization Add"),
        (
            """m = ReduceMean(x, last) d = Sub(x, m) p = Mul(d, d) v = ReduceMean(p, a2) e = Add(v, eps)
            r = Sqrt(e) i = Reciprocal(r) k = Mul(i, g) xk = Mul(x, k) mk = Mul(m, k) o = Sub(b, mk)
            y = Add(xk, o)""",
            "LayerNormalization",
        ),
        (
            """m = ReduceMean(x, last) d = Sub(x, m) p = Mul(d, d) s = ReduceSum(p, a2) v = Div(s, two)
            e = Add(v, eps) r = Sqrt(e) y = Div(d, r)""",
            "LayerNormalization",
        ),
        (standardized("a1", "a1") + "y = Mul(n, column)", "Transpose LayerNormalization Transpose"),
        (ONE_PASS.replace("AXIS", "a1"), "Transpose LayerNormalization Transpose"),
        (RMS + "r = Sqrt(e) i = Reciprocal(r) n = Mul(x, i) y = Mul(g, n)", "RMSNormalization"),
        (RMS + "i = Pow(e, minus_half) n = Mul(i, x) y = Add(n, b)", "RMSNormalization Add"),
    ],
)
def test_spellings(body, ops):
    assert fused(body) == ops.split()


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        (standardized() + "s = Mul(g, n) y = Add(s, b)", True),
        (standardized() + "y = Mul(n, g)", False),
        (standardized() + "y = Mul(n, two)", False),
        (standardized().replace("Pow(d, two)", "Mul(d, d)") + "s = Mul(n, g) y = Add(s, b)", False),
        (standardized("a1", "a1") + "y = Mul(n, column)", False),
        (ONE_PASS.replace("AXIS", "a1"), False),
    ],
)
def test_raw_data_is_fused_only_where_onnxruntime_would_do_it(body, is_fused, tmp_path):
    assert ("Sqrt" not in fused(body, opset=18, source="x")) == is_fused
    if is_fused:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 4
        model = parse(f"(float[N,8,8] x) => (float[N,8,8] y) {{ {body} }}", WEIGHTS)
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        assert operators(onnx.load(tmp_path / "loaded.onnx")) == ["LayerNormalization"]


def test_parameters_that_are_inputs():
    body = standardized() + "s = Mul(gain, n) y = Add(s, shift)"
    assert fused(body, inputs=", float[8] gain, float[8] shift") == ["LayerNormalization"]


def test_dynamic_space_becomes_instance_normalization():
    body = standardized("space", "space") + "y = Mul(n, channels)"
    assert fused(body, shape="N,8,H,W") == ["InstanceNormalization"]


def test_rounding_by_a_large_offset_after_a_norm_is_kept():
    body = standardized() + "s = Mul(n, g) t = Add(s, rounder) y = Sub(t, rounder)"
    assert fused(body)[-1] == "Sub"


@pytest.mark.parametrize(("dtype", "epsilon", "height"), [("float", 1e-12, 3), ("float16", 0.01, 0)])
def test_flat_and_empty_images_survive(dtype, epsilon, height):
    kind = np.float32 if dtype == "float" else np.float16
    body = standardized("space", "space") + "y = Add(n, channels)"
    weights = WEIGHTS | {"eps": kind(epsilon), "channels": WEIGHTS["channels"].astype(kind)}
    model = parse(f"({dtype}[1,8,H,4] x) => ({dtype}[1,8,H,4] y) {{ {body} }}", weights)
    assert "InstanceNormalization" not in check(model, feeds=[{"x": np.full((1, 8, height, 4), 5, kind)}]).ops


def test_casts_around_a_float16_norm_go():
    body = "x = Cast<to=1>(h) " + RMS + "r = Sqrt(e) n = Div(x, r) c = Cast<to=10>(n) y = Mul(half_g, c)"
    assert fused(body, dtype="float16", source="h") == ["RMSNormalization"]


def test_before_opset_17_only_what_onnxruntime_does_not_fuse_changes():
    assert "InstanceNormalization" in fused(ONE_PASS.replace("AXIS", "a1"), opset=15)
    body = standardized().replace("(x, last)", "<axes=[-1]>(x)").replace("(p, last)", "<axes=[-1]>(p)")
    assert "Sqrt" in fused(body + "y = Mul(n, g)", opset=15)


@pytest.mark.parametrize(
    "body",
    [
        standardized("a1", "a2") + "y = Mul(n, g)",
        ONE_PASS.replace("AXIS", "a2"),
        standardized().replace("e = Add(v, eps) r = Sqrt(e)", "e = Sqrt(v) r = Add(e, eps)") + "y = Neg(n)",
        standardized().replace("Div(d, r)", "Div(x, r)") + "y = Neg(n)",
        standardized().replace("Div(d, r)", "Mul(d, r)") + "y = Neg(n)",
    ],
)
def test_near_misses_are_no_layer_normalization(body):
    assert not {"LayerNormalization", "InstanceNormalization"} & set(fused(body))


@pytest.mark.parametrize(
    ("enable", "start", "count"),
    [([], "Conv(raw, w)", 6), (["fuse-group-norm"], "Conv(raw, w)", 2), (["fuse-group-norm"], "Neg(raw)", 6)],
)
def test_group_normalization_is_fused_on_request_behind_a_layer(enable, start, count):
    model = parse(
        f"""(float[2,8,3,3] raw) => (float[2,8,3,3] y) {{ x = {start}
        r = Reshape(x, groups) n = InstanceNormalization<epsilon=0.1>(r, gain, shift) t = Reshape(n, back)
        s = Mul(t, channels) y = Add(channels, s) }}""",
        WEIGHTS
        | {
            "gain": normal(2),
            "shift": normal(2, seed=1),
            "w": normal(8, 8, 1, 1),
            "groups": [0, 2, -1],
            "back": [2, 8, 3, 3],
        },
        opset=21,
    )
    assert len(check(model, only=["remove-no-ops", *enable]).ops) == count


@pytest.mark.parametrize(("layers", "hinted"), [(1, False), (4, True)])
def test_a_higher_opset_is_suggested_where_it_saves_much(layers, hinted):
    layer = """m# = ReduceMean<axes=[-1]>(x#) d# = Sub(x#, m#) p# = Pow(d#, two)
        v# = ReduceMean<axes=[-1]>(p#) e# = Add(v#, eps) r# = Sqrt(e#) x@ = Div(d#, r#) """
    body = "".join(layer.replace("#", str(i)).replace("@", str(i + 1)) for i in range(layers))
    notes = check(
        parse(f"(float[N,8] x0) => (float[N,8] x{layers}) {{ {body} }}", WEIGHTS, opset=13)
    ).log.notes
    assert any("--opset 17" in note for note in notes) == hinted
