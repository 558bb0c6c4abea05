"""Converted inputs and outputs with the check, the user's data and the other flags."""

from contextlib import ExitStack

import numpy as np
import onnx
import pytest

import onnxfold
from onnxfold.passes.edit import interface
from onnxfold.pipeline.converted import Converted
from onnxfold.pipeline.search import Replay
from onnxfold.pipeline.selection import make_plan
from onnxfold.settings.layers import options_from
from onnxfold.settings.options import CheckOptions
from onnxfold.verification import Check, InterfaceEdits
from tests.commands import cli, save
from tests.support import assert_same, normal, parse, rewritten, run


def network(dims="N,3,H,W"):
    return parse(
        f"""(float[{dims}] x, float gain) => (float[?,16,?,?] y) {{
        a = Conv<pads=[1,1,1,1]>(x, w) h = Relu(a) c = Conv(h, v) y = Mul(c, gain) }}""",
        {"w": normal(16, 3, 3, 3) / 4, "v": normal(16, 16, 1, 1) / 4},
    )


CAMERA = {
    "rename": "x=pixels,y=map", "input_type": "pixels:uint8", "input_layout": "x:nhwc", "swap_channels": "x",
    "mean": "x:124,116,104", "std": "x:58", "output_layout": "map:nhwc",
}  # fmt: skip
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 6, 5, 3), np.uint8)
X = ((PIXELS[..., ::-1] - np.float32([124, 116, 104])) / 58).transpose(0, 3, 1, 2)
GAIN = np.array(2, np.float32)


@pytest.mark.parametrize(
    ("dims", "flags"),
    [
        ("N,3,H,W", {"opset": 13, "test_shape": "pixels:2,7,9,3"}),
        ("N,3,H,W", {"input_shape": "pixels:2,6,5,3", "fp16": True, "data": {"pixels": PIXELS}}),
        ("1,3,6,5", {"input_shape": "x:batch,3,6,5", "data": {"x": X}}),
    ],
)
def test_they_combine_with_other_flags(dims, flags):
    result = onnxfold.optimize(network(dims), pin="gain=2", strict=True, **CAMERA, **flags)
    assert any("converted by numpy" in line for line in result.report["models"][0]["check"]["covered"])
    (want,) = run(network(), {"x": X, "gain": GAIN})
    got = run(result.model, {"pixels": PIXELS})
    assert_same([want.transpose(0, 2, 3, 1)], got, 1e-2 if "fp16" in flags else None)


def test_the_ends_of_a_cut_can_be_converted():
    edits = {"rename": "h=start,c=end", "input_layout": "start:nhwc", "output_type": "c:float16"}
    result = onnxfold.optimize(network(), inputs="start", outputs="end", strict=True, **edits)
    h = normal(1, 2, 2, 16)
    assert_same([(h @ normal(16, 16, 1, 1)[..., 0, 0].T / 4).transpose(0, 3, 1, 2).astype(np.float16)],
                run(result.model, {"start": h}))  # fmt: skip


@pytest.mark.parametrize(
    "flags",
    [
        {"input_layout": "h:nhwc"},
        {"input_shape": "h:batch,16,6,5"},
        {"input_shape": "h:3,16,6,5", "rename": "h=start"},
    ],
)
def test_the_users_data_reaches_the_inputs_of_a_cut(flags):
    result = onnxfold.optimize(network("2,3,6,5"), inputs="h", data={"x": X, "gain": 2}, strict=True, **flags)
    covered = " ".join(result.report["models"][0]["check"]["covered"])
    assert "given inputs" in covered.rpartition("the result against the edited model")[2]


def test_fp16_measures_a_cut_on_the_users_data():
    result = onnxfold.optimize(network(), inputs="h", fp16=True, verify=False, data={"x": X * 1e6, "gain": 2})
    (y,) = run(result.model, {"h": np.full((1, 16, 1, 1), 1e6, np.float32), "gain": GAIN})
    assert np.isfinite(y).all()


def test_data_that_cannot_reach_a_cut_gets_a_warning():
    model = parse("(float[2] x) => (float[2] y) <float[2] h> { h = my.Op(x) y = Neg(h) }", domains=["my"])
    result = onnxfold.optimize(model, inputs="h", rename="h=start", data={"x": normal(2)})
    assert "--data is not used" in " ".join(result.report["models"][0]["warnings"])


def test_an_input_that_is_an_output_takes_one_narrower_type():
    model = parse("(float[2] x) => (float[2] x, float[2] y) { y = Neg(x) }")
    result = onnxfold.optimize(model, input_type="x:float16", output_type="x:float16", strict=True)
    x = normal(2, dtype=np.float16)
    assert_same([x, -x.astype(np.float32)], run(result.model, {"x": x}))
    with pytest.raises(onnxfold.OptionError, match="both an input and an output"):
        onnxfold.optimize(model, input_type="x:float64", output_type="x:float64")


@pytest.mark.parametrize(
    "wrong", [{"channels": (0, 1, 2)}, {"mean": (104, 116, 124)}, {"std": (57,)}, {"token_axis": 0}]
)
def test_the_check_does_not_trust_the_edit(wrong, monkeypatch):
    convert = interface.convert_ports

    def wrongly(context, ports):
        side = ports.outputs if "token_axis" in wrong else ports.inputs
        changed = {name: port._replace(**wrong) for name, port in side.items()}
        convert(context, ports._replace(**{"outputs" if "token_axis" in wrong else "inputs": changed}))

    monkeypatch.setattr(interface, "convert_ports", wrongly)
    with pytest.raises(onnxfold.MismatchError, match="against the source, the output 'map'"):
        onnxfold.optimize(network(), only="none", **CAMERA)


def data_for_result(model, **settings):
    options = options_from(settings)
    converted = Converted(Replay(model, False), make_plan(options), options)
    return converted.fitted(converted.options.part(CheckOptions)).data


EDITS = CAMERA | {"input_type": "x:uint8", "output_layout": None}


@pytest.mark.parametrize("name", ["x", "pixels"])
@pytest.mark.parametrize("array", [X, PIXELS, PIXELS.tolist()])
def test_data_may_be_for_either_interface(name, array):
    (feed,) = data_for_result(network(), data={name: array, "gain": 2}, **EDITS)
    assert_same([PIXELS, GAIN], [feed["pixels"], feed["gain"]])


@pytest.mark.parametrize("is_raw", [False, True])
def test_values_tell_whether_floats_are_normalized(is_raw):
    raw = PIXELS.transpose(0, 3, 1, 2).astype(np.float32)
    data = {"x": raw if is_raw else (raw - 120) / 58, "gain": 2}
    assert_same(raw, data_for_result(network(), data=data, mean="x:120", std="x:58")[0]["x"])


def test_generated_floats_are_of_the_size_that_the_mean_and_deviation_imply(tmp_path):
    options = options_from({"mean": "x:120", "std": "x:58"})
    converted = Converted(Replay(network(), False), make_plan(options), options)
    source = save(network(), tmp_path / "a.onnx")
    with ExitStack() as resources:
        path, edits = converted.stand_in(source, InterfaceEdits(), resources)
        x = resources.enter_context(Check(path, converted.fitted(CheckOptions()), edits)).source_feed()["x"]
    assert 100 < x.mean() < 140 and 45 < x.std() < 70


def test_a_budget_and_its_samples_may_use_the_old_names():
    data = [{"x": X + shift, "gain": 2} for shift in (0, 0.1, 0.2)]
    result = onnxfold.optimize(network(), fp16=True, max_error="y:2%", min_speedup=0.01, data=data, **EDITS)
    assert result.status == "verified"


def test_data_that_fits_neither_interface_is_refused():
    with pytest.raises(onnxfold.OptionError, match="does not fit"):
        data_for_result(network(), data={"x": normal(1, 4, 4, 4), "gain": 2}, **EDITS)
    ids = parse("(int64[1] ids) => (int64[1] y) { y = Neg(ids) }")
    with pytest.raises(onnxfold.OptionError, match="takes int32"):
        data_for_result(ids, data={"ids": np.array([2**40])}, input_type="int32")


def test_defaults_draws_and_rare_types_keep_their_check_under_new_names():
    model = parse(
        """(bfloat16[4] x, float[1] d) => (bfloat16[4] y) <float[1] d = {2}> {
        f = Cast<to=1>(x) r = RandomUniformLike(f) s = Sum(f, r, d) y = Cast<to=16>(s) }"""
    )
    assert onnxfold.optimize(model, rename="x=a,d=b,y=c").status == "verified"


def test_weights_stay_in_their_own_file(tmp_path):
    source = save(network(), tmp_path / "a.onnx", save_as_external_data=True, location="a.bin")
    ran = cli("optimize", source, "-o", tmp_path / "b.onnx", "--swap-channels", "x", "--strict")
    assert ran.status == 0, ran.err
    assert any(
        t.external_data for t in onnx.load(tmp_path / "b.onnx", load_external_data=False).graph.initializer
    )


def test_the_folding_can_be_turned_off():
    assert "Gather" in rewritten(network(), swap_channels="x", disable="fold-edits").ops
