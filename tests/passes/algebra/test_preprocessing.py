import numpy as np
import pytest

from tests.passes.algebra.support import becomes

OFFSET, SCALE, THRESHOLD = np.float32(49222.54), np.float32(6.56e-5), np.float32(0.3137)
IMPUTER = "ai.onnx.ml.Imputer<imputed_value_floats=[60000.0], replaced_value_float=nan>"


def scaler(offset=OFFSET, scale=SCALE):
    return f"ai.onnx.ml.Scaler<offset=[{float(offset)!r}], scale=[{float(scale):.20f}]>"


def stumps(mode):
    """Return two trees: one tests feature 1 and one feature 0."""
    return f"""ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0,0,0,1,1,1],
        nodes_nodeids=[0,1,2,0,1,2],
        nodes_featureids=[1,0,0,0,0,0], nodes_modes=["{mode}","LEAF","LEAF","BRANCH_LEQ","LEAF","LEAF"],
        nodes_values=[{float(THRESHOLD)!r},0.0,0.0,0.5,0.0,0.0], nodes_truenodeids=[1,0,0,1,0,0],
        nodes_falsenodeids=[2,0,0,2,0,0], target_treeids=[0,0,1,1], target_nodeids=[1,2,1,2],
        target_ids=[0,0,0,0], target_weights=[1.0,2.0,10.0,20.0]>"""


def run_pipeline(expected, steps, model, values, **options):
    body = f"{steps} f = Concat<axis=1>(other, s) y = {model}(f)"
    text = f"(float[N,1] x, float[N,1] other) => (float[N,1] y) {{ {body} }}"
    x = np.array(values, np.float32).reshape(-1, 1)
    feed = {"x": x, "other": np.arange(x.size, dtype=np.float32).reshape(-1, 1) % 2}
    becomes(expected, text, domains=["ai.onnx.ml"], feeds=[feed], **options)


@pytest.mark.parametrize("mode", ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT"])
def test_every_float_near_a_threshold_goes_the_same_way(mode):
    crossing = np.float32(THRESHOLD / SCALE + OFFSET)
    near = (crossing.view(np.int32) + np.arange(-50, 50, dtype=np.int32)).view(np.float32)
    values = [*near, np.nan, np.inf, -np.inf]
    run_pipeline(
        "Concat TreeEnsembleRegressor", f"i = {IMPUTER}(x) s = {scaler()}(i)", stumps(mode), values, rtol=0
    )


@pytest.mark.parametrize(
    ("step", "mode"),
    [
        (scaler(scale=-SCALE), "BRANCH_LEQ"),
        (scaler(), "BRANCH_EQ"),
        (IMPUTER, "BRANCH_NEQ"),
        (IMPUTER.replace("nan", "0.0"), "BRANCH_LEQ"),
    ],
)
def test_what_thresholds_cannot_express_stays(step, mode):
    run_pipeline(None, f"s = {step}(x)", stumps(mode), [0, 1e5, np.nan])


@pytest.mark.parametrize(("scale", "expected"), [(SCALE, "Concat LinearRegressor"), (1.0, None)])
def test_a_linear_model_takes_a_scaler_that_does_not_cancel(scale, expected):
    model = "ai.onnx.ml.LinearRegressor<coefficients=[2.0,-3.0], intercepts=[0.5]>"
    run_pipeline(expected, f"s = {scaler(scale=scale)}(x)", model, [0, 49222.5, 1e5])
