import numpy as np
import pytest
from onnx import numpy_helper

from onnxfold.errors import OptionError
from onnxfold.verification import CheckOptions, InterfaceEdits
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


@pytest.mark.parametrize("save", [as_npz, as_npy_files, as_test_data_sets, with_numpy_default_types])
def test_each_form_of_data_is_the_feed(save, tmp_path):
    (feed,) = feeds(MODEL, data=save(tmp_path))
    for name, array in DATA.items():
        np.testing.assert_array_equal(feed[name], array, strict=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({**DATA, "xx": 1}, "no input 'xx'. Did you mean 'x'"),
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


def test_files_that_hold_no_data_are_refused(tmp_path):
    with pytest.raises(OptionError, match="no inputs there"):
        verdict(MODEL, data=tmp_path)
    with pytest.raises(OptionError, match="No such file"):
        verdict(MODEL, data=tmp_path / "missing.npz")
    (tmp_path / "text.npz").write_text("hello")
    with pytest.raises(OptionError, match=r"it is not an \.npz file"):
        verdict(MODEL, data=tmp_path / "text.npz")


def test_data_must_fit_the_sizes_that_an_edit_fixed():
    with pytest.raises(OptionError, match="sizes now fixed"):
        verdict(MODEL, data=DATA, edits=InterfaceEdits(input_shapes={"x": (5, 3)}))


def test_a_test_shape_also_sizes_the_dims_of_that_name():
    assert {(f["x"].shape, f["k"].shape) for f in feeds(MODEL, test_shapes={"x": (40, 3)})} == {
        ((40, 3), (40,))
    }


@pytest.mark.parametrize("shapes", [{"z": (1, 3)}, {"x": (1, 4)}, {"x": (3,)}])
def test_a_wrong_test_shape_is_refused(shapes):
    with pytest.raises(OptionError, match="--test-shape"):
        verdict(MODEL, test_shapes=shapes)


def test_a_missing_provider_is_an_error_and_a_short_name_works():
    with pytest.raises(OptionError, match="no provider 'Abacus'"):
        verdict(MODEL, provider="Abacus")
    assert "CPUExecutionProvider" in verdict(MODEL, provider="cpu").covered[0]


def test_a_library_that_does_not_load_is_an_error(tmp_path):
    with pytest.raises(OptionError, match="custom operator library"):
        verdict(MODEL, custom_ops=[tmp_path / "ops.so"])


@pytest.mark.parametrize("bad", [{"rtol": -1}, {"atol": float("nan")}, {"timeout": 0}, {"seed": -1}])
def test_bad_numbers_are_refused(bad):
    with pytest.raises(OptionError):
        CheckOptions(**bad)
