"""Each trait against the schemas, or against a run of onnx's reference implementation."""

from itertools import combinations

import numpy as np
import onnx
import pytest
from onnx import defs, helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from onnxfold.ops import traits
from tests.support import normal

TRAITS = {
    name: {key if isinstance(key, str) else key[0] for key in trait}
    for name, trait in vars(traits).items()
    if name.isupper() and not isinstance(trait, str)
}
SCHEMAS = {
    schema.name: defs.get_schema(schema.name) for schema in defs.get_all_schemas() if not schema.domain
}
X = normal(2, 4, 2, 2) * 3
WIDE = np.array([-1e6, -20, -1, -0.3, 0, 0.3, 1, 20, 1e6], np.float32)

# The inputs after X, and the attributes, of the operators that need any.
ARGUMENTS = {
    "AveragePool": ([], {"kernel_shape": [2, 1]}),
    "BitShift": ([], {"direction": "LEFT"}),
    "Cast": ([], {"to": onnx.TensorProto.DOUBLE}),
    "CenterCropPad": ([[2, 2, 4, 2]], {}),
    "Compress": ([[True, False, True]], {"axis": 1}),
    "Concat": ([], {"axis": 0}),
    "CumSum": ([1], {}),
    "DepthToSpace": ([], {"blocksize": 2}),
    "Expand": ([[3, 1, 1, 1, 1]], {}),
    "Gather": ([[1, 1, 0]], {}),
    "GatherElements": ([[[[[1, 0]] * 2] * 4]], {}),
    "GatherND": ([[[1, 2]]], {}),
    "MaxPool": ([], {"kernel_shape": [2, 1]}),
    "PRelu": ([np.float32(0.25)], {}),
    "Pad": ([[0, 0, 1, 0, 0, 0, 0, 2]], {}),
    "Reshape": ([[8, -1]], {}),
    "ReverseSequence": ([[1, 2, 2, 1]], {}),
    "Slice": ([[1], [3], [1]], {}),
    "SpaceToDepth": ([], {"blocksize": 2}),
    "Split": ([[2]], {}),
    "Tile": ([[1, 2, 1, 1]], {}),
    "Unsqueeze": ([[1]], {}),
}


def each(trait):
    """An older onnx lacks the newest operators."""
    return pytest.mark.parametrize("op", sorted(set(trait) & SCHEMAS.keys()))


def apply(op, *given):
    others, attributes = ARGUMENTS.get(op, ([], {}))
    feed = {f"x{index}": np.asarray(value) for index, value in enumerate([*given, *others])}
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(helper.make_node(op, list(feed), ["y"], **attributes)).run(None, feed)[0]


def operand(op, array, index=0):
    """Return the numbers in a type that this input takes."""
    formals = SCHEMAS[op].inputs
    types = formals[min(index, len(formals) - 1)].types
    if "tensor(float)" in types and op != "Mod":
        return array
    return (np.abs(array) + 1).astype(np.uint8) if "tensor(uint8)" in types else array > 0


@pytest.mark.skipif(defs.onnx_opset_version() < 29, reason="this onnx lacks the newest operators")
@pytest.mark.parametrize("name", TRAITS)
def test_a_trait_names_real_operators(name):
    schemas = [*defs.get_all_schemas(), *get_all_operator_schema()]
    real = SCHEMAS.keys() | {f"{schema.domain}::{schema.name}" for schema in schemas}
    assert TRAITS[name] and TRAITS[name] - real == set()


def test_traits_that_the_schemas_show_are_complete():
    def having(test):
        return {name for name, schema in SCHEMAS.items() if any(map(test, schema.attributes.values()))}

    assert having(lambda spec: spec.name == "seed") == traits.RANDOM | {"Dropout"}
    assert having(lambda spec: spec.type == defs.OpSchema.AttrType.GRAPH) == traits.CONTROL_FLOW
    assert having(lambda spec: spec.name == "noop_with_empty_axes") == traits.REDUCTIONS
    assert having(lambda spec: spec.name == "select_last_index") == traits.ARG_REDUCTIONS
    assert having(lambda spec: spec.name == "hidden_size") == traits.RECURRENT
    assert having(lambda spec: spec.name == "ceil_mode") == traits.POOLS


def test_an_operator_has_one_rounding_hazard():
    kinds = traits.CONTINUOUS, traits.JUMPS_AT_POINTS, traits.POLES, traits.SAMPLING, traits.ROUNDING
    assert all(first.isdisjoint(second) for first, second in combinations(kinds, 2))


@each(traits.AXES_INPUT_SINCE)
def test_axes_become_an_input(op):
    since = traits.AXES_INPUT_SINCE[op]
    assert "axes" in defs.get_schema(op, since - 1).attributes
    assert defs.get_schema(op, since).inputs[1].name == "axes"


@each(traits.REDEFINED)
def test_a_new_meaning_comes_with_a_new_version(op):
    assert defs.get_schema(op, traits.REDEFINED[op]).since_version == traits.REDEFINED[op]


@pytest.mark.parametrize(("op", "name", "value"), traits.VALUE_SINCE)
def test_a_late_value_is_described_from_its_opset_on(op, name, value):
    since = traits.VALUE_SINCE[op, name, value]
    if since > defs.onnx_opset_version():
        pytest.skip("this onnx lacks the opset")
    before, after = (defs.get_schema(op, opset).attributes.get(name) for opset in (since - 1, since))
    assert value in after.description and not (before and value in before.description)


@each(traits.MOVING)
def test_moves_choose_by_position(op):
    places = apply(op, np.arange(1, X.size + 1, dtype=np.float32).reshape(X.shape)).astype(int)
    np.testing.assert_array_equal(apply(op, X), np.append(0, X)[places])
    assert places.all() or op not in traits.COPYING
    assert sorted(places.flat) == list(range(1, X.size + 1)) or op not in traits.REORDERING
    assert sorted(places.flat) == list(places.flat) or op not in traits.RESHAPES


@each(traits.UNARY)
def test_unary_operators_take_each_element_alone(op):
    x = operand(op, WIDE)
    np.testing.assert_allclose(apply(op, x), [apply(op, x[[at]])[0] for at in range(len(x))], rtol=1e-6)


@each(traits.BROADCASTING)
def test_broadcasting_operands_may_be_spelt_out(op):
    shapes = [(2, 3), (3,), (2, 1)][: 3 if op == "Where" else 2]
    small = [operand(op, normal(*shape) * 3, index) for index, shape in enumerate(shapes)]
    np.testing.assert_allclose(apply(op, *small), apply(op, *np.broadcast_arrays(*small)), rtol=1e-6)


@each(traits.COMMUTATIVE)
def test_commutative_operands_may_be_swapped(op):
    a, b = operand(op, X), operand(op, X[::-1])
    np.testing.assert_array_equal(apply(op, a, b), apply(op, b, a))


@each(traits.NEUTRAL)
def test_a_neutral_operand_changes_nothing(op):
    x = operand(op, X)
    np.testing.assert_array_equal(apply(op, x, np.full_like(x, traits.NEUTRAL[op])), x)


@each(traits.VARIADIC | traits.PLAIN_REDUCTIONS)
def test_a_single_element_is_the_result(op):
    assert apply(op, np.float32([-2.5])).tolist() == [-2.5]


@each(traits.EXTREMES)
def test_an_extreme_is_an_element(op):
    assert np.isin(apply(op, X), X).all()


@each(traits.SUMS)
def test_sums_are_linear_with_positive_weights(op):
    ones = apply(op, np.ones_like(X))
    np.testing.assert_allclose(apply(op, X + 1), apply(op, X) + ones, atol=1e-4)
    assert ones.min() > 0 and (ones.max() <= 1 or op not in traits.MEANS)


@each(traits.NONNEGATIVE)
def test_nonnegative_results(op):
    assert not (apply(op, WIDE) < 0).any()


@each(traits.POSITIVE)
def test_positive_results(op):
    assert apply(op, X).min() > 0


@each(traits.SQUASHING)
def test_squashed_results(op):
    assert np.abs(apply(op, WIDE)).max() <= 2


@each(traits.RECTIFIERS)
def test_rectifiers_level_off_only_at_zero(op):
    lowest, zero, highest = apply(op, np.float32([-50, 0, 50]))
    assert zero == 0 and highest == pytest.approx(50) and not 1e-6 < abs(lowest) < 0.4


@each(traits.ROUNDING)
def test_rounding_gives_a_near_whole_number(op):
    y = apply(op, X)
    assert (y % 1 == 0).all() and (np.abs(y - X) < 1).all()
