import json
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxfold.errors import OptionError
from onnxfold.verification import InterfaceEdits
from onnxfold.verification.inputs import user_data
from tests.support import normal, parse
from tests.verification.helpers import feeds, verdict

MODEL = parse("(float[N, 3] x, int32[N] k) => (float[N, 3] y) { y = Gather(x, k) }")
DATA = {"x": normal(2, 3), "k": np.array([1, 0], np.int32)}


def as_npz(folder):
    np.savez(folder / "in.npz", **DATA)
    return folder / "in.npz"


def as_npy_files(folder):
    for name, array in DATA.items():
        np.save(folder / f"{name}.npy", array)
    return folder


def as_test_data_sets(folder):
    (folder / "test_data_set_0").mkdir()
    for index, array in enumerate(DATA.values()):
        file = folder / "test_data_set_0" / f"input_{index}.pb"
        file.write_bytes(numpy_helper.from_array(array).SerializeToString())
    return folder


def with_numpy_default_types(_):
    return {"x": DATA["x"].astype(float), "k": [1, 0]}


def as_positional_npz(folder):
    np.savez(folder / "in.npz", *DATA.values(), np.arange(7))
    return folder / "in.npz"


def with_other_arrays(folder):
    np.savez(folder / "in.npz", labels=np.array([{}], object), y=normal(2, 3), **DATA)
    return folder / "in.npz"


def among_other_files(folder):
    np.save(folder / "labels.npy", np.arange(7))
    return as_npy_files(folder)


def as_a_flag_for_each_input(folder):
    return as_npy_files(folder) / "k.npy", folder / "x.npy"


LISTS = {name: array.tolist() for name, array in DATA.items()}
REQUEST = {"inputs": [{"name": n, "shape": a.shape, "data": a.ravel().tolist()} for n, a in DATA.items()]}


def as_json(document, encoding="utf-8"):
    def save(folder):
        (folder / "in.json").write_text(json.dumps(document, indent=1), encoding, newline="\r\n")
        return folder / "in.json"

    return save


FORMS = [as_npz, as_npy_files, as_test_data_sets, with_numpy_default_types, as_positional_npz]
FORMS += [with_other_arrays, among_other_files, as_a_flag_for_each_input]
FORMS += [as_json(LISTS, "utf-8-sig"), as_json([LISTS], "utf-16"), as_json({"inputs": LISTS, "outputs": 1})]
FORMS += [as_json(REQUEST), as_json(LISTS | {"k": [1.0, 0.0], "note": "a cat"})]


@pytest.mark.parametrize("save", FORMS)
def test_each_form_of_data_is_the_feed(save, tmp_path):
    (feed,) = feeds(MODEL, data=save(tmp_path))
    for name, array in DATA.items():
        np.testing.assert_array_equal(feed[name], array, strict=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"k": DATA["k"], "xx": 1}, "no input 'xx'. Did you mean 'x'"),
        ({"x": DATA["x"]}, "no data for the input 'k'"),
        ({**DATA, "k": np.array([0.5, 1])}, "'k' takes int32, not this float64"),
        ({**DATA, "k": np.array([2**40, 1])}, "'k' takes int32"),
        ({**DATA, "x": normal(2, 4)}, r"shape \[N, 3\], which \[2, 4\] does not fit"),
        ({**DATA, "k": np.array([9, 9])}, "does not run on this data: Gather node"),
    ],
)
def test_wrong_data_is_explained(data, message):
    with pytest.raises(OptionError, match=message):
        verdict(MODEL, data=data)


def values_of(data, dtype="float"):
    model = parse(f"({dtype}[N] x) => ({dtype}[N] y) {{ y = Identity(x) }}")
    inputs = user_data.declared_inputs(model.graph.input)
    return [feed["x"].tolist() for feed in user_data.read_feeds(data, inputs, ["x"]).values()]


def test_a_folder_of_samples_and_further_sources_add_up(tmp_path):
    (tmp_path / "e").mkdir()
    np.save(tmp_path / "a.npy", [1])
    np.savez(tmp_path / "b.npz", x=[2.5])
    onnx.save_tensor(numpy_helper.from_array(np.float32([3])), tmp_path / "c.pb")
    (tmp_path / "d.jsonl").write_text('{"x": [4]}\n\n{"x": [5]}\n')
    np.save(tmp_path / "e" / "x.npy", [6])
    (tmp_path / "config.json").write_text('{"mean": 0.5}')
    (tmp_path / "labels.json").write_text('["cat", "dog"]')
    (tmp_path / "loop").symlink_to(".")
    assert values_of((tmp_path, {"x": [7]}, {"x": [8]})) == [[1], [2.5], [3], [4], [5], [6], [7], [8]]
    assert values_of(tmp_path / "c.pb") == [[3]]


def test_unnamed_arrays_for_one_input_are_samples_if_they_are_alike(tmp_path):
    np.savez(tmp_path / "in.npz", [1.0], [2.0, 3.0], np.array([0, 1]))
    assert values_of(tmp_path / "in.npz") == [[1], [2, 3]]


def test_bfloat16_comes_back_from_the_bytes_that_numpy_saves(tmp_path):
    np.save(tmp_path / "in.npy", np.array([1.5], ml_dtypes.bfloat16))
    assert values_of(tmp_path / "in.npy", "bfloat16") == [[1.5]]


@pytest.mark.parametrize(
    ("text", "dtype", "message"),
    [
        ('{"x": [1, null]}', "float", "takes float, not None"),
        ('{"x": ["1,5"]}', "float", "takes float, not '1,5'"),
        ('{"x": [[1], [1, 2]]}', "float", "differ in length"),
        ('{"x": [1], "x": [2]}', "float", "'x' is given twice"),
        ('{"x": [1,]}', "float", "not valid JSON"),
        ('{"images": [1]}', "float", "no input 'images'"),
        ("[70000]", "float16", "which holds 70000"),
        ("[2]", "bool", "which holds 2"),
        ("[-1]", "uint8", "which holds -1"),
        ("[1]", "string", "takes string"),
    ],
)
def test_json_that_would_be_misread_is_explained(text, dtype, message, tmp_path):
    (tmp_path / "in.json").write_text(text)
    with pytest.raises(OptionError, match=re.escape(message)):
        values_of(tmp_path / "in.json", dtype)


def test_a_misspelt_name_of_an_input_with_a_default_is_not_left_aside():
    model = parse("(float x, float scale) => (float y) { y = Mul(x, scale) }")
    inputs = user_data.declared_inputs(model.graph.input)
    with pytest.raises(OptionError, match="Did you mean 'scale'"):
        user_data.read_feeds({"x": 1, "scales": 2}, inputs, ["x"])


def test_files_that_hold_no_data_are_refused(tmp_path):
    with pytest.raises(OptionError, match="no inputs there"):
        verdict(MODEL, data=tmp_path)
    with pytest.raises(OptionError, match="No such file"):
        verdict(MODEL, data=tmp_path / "missing.npz")
    (tmp_path / "text.npz").write_text("hello")
    with pytest.raises(OptionError, match=r"it is not an \.npz"):
        verdict(MODEL, data=tmp_path / "text.npz")


def test_data_must_fit_the_sizes_that_an_edit_fixed():
    with pytest.raises(OptionError, match="sizes now fixed"):
        verdict(MODEL, data=DATA, edits=InterfaceEdits(input_shape={"x": (5, 3)}))


def test_a_test_shape_also_sizes_the_dims_of_that_name():
    assert {(f["x"].shape, f["k"].shape) for f in feeds(MODEL, test_shape={"x": (40, 3)})} == {
        ((40, 3), (40,))
    }


@pytest.mark.parametrize("shapes", [{"z": (1, 3)}, {"x": (1, 4)}, {"x": (3,)}])
def test_a_wrong_test_shape_is_refused(shapes):
    with pytest.raises(OptionError, match="--test-shape"):
        verdict(MODEL, test_shape=shapes)


def test_a_missing_provider_is_an_error_and_a_short_name_works():
    with pytest.raises(OptionError, match="no provider 'Abacus'"):
        verdict(MODEL, provider="Abacus")
    assert "CPUExecutionProvider" in verdict(MODEL, provider="cpu").covered[0]


def test_a_library_that_does_not_load_is_an_error(tmp_path):
    with pytest.raises(OptionError, match="custom operator library"):
        verdict(MODEL, custom_ops=[tmp_path / "ops.so"])
