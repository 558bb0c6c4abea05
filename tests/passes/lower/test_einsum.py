import numpy as np
import pytest

import onnxfold
from tests.passes.lower.lacking import lowered, why_left
from tests.support import assert_same, normal, operators, parse, rewritten, run

EQUATIONS = [
    "ii->i", "ii->", "iij->ji", "iii->i", "ijk->ki", "ij->", "ij,jk", "i,i->", "i,j->ij", "ij,ij->i",
    "abc,abc->", "abcd,cde->abe", "bhid,bhjd->bihj", "abc,dcb->da", "ab,cd->ac", "iij,jk->ik",
    "ij,jk,kl->il", "bi,ijk,bj->bk", "a,a,a->a", "a,b,c,ab->c", ",ab->ba", "abk,cdk->acbd",
]  # fmt: skip
SIZES = dict(zip("abcdehijkl", (2, 3, 4, 5, 3, 2, 3, 4, 5, 2), strict=True))


def einsum(equation, shapes, rank, dtype="float"):
    def typed(sizes):
        return f"{dtype}[{','.join(map(str, sizes))}]" if len(sizes) else dtype

    inputs = ", ".join(f"{typed(shape)} x{index}" for index, shape in enumerate(shapes))
    names = ", ".join(f"x{index}" for index in range(len(shapes)))
    return parse(f'({inputs}) => ({typed("?" * rank)} y) {{ y = Einsum<equation="{equation}">({names}) }}')


def assert_like_numpy(result, equation, shapes, dtype=np.float32):
    arrays = [(normal(*shape, seed=index) * 3).astype(dtype) for index, shape in enumerate(shapes)]
    got = run(result.model, {f"x{index}": np.asarray(array) for index, array in enumerate(arrays)})[0]
    assert_same(np.asarray(np.einsum(equation, *arrays)), got, 1e-4)


@pytest.mark.parametrize("settings", [{"deny": "Einsum"}, {"deny": "Einsum,MatMul"}, {"opset": 11}])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("equation", EQUATIONS)
def test_any_equation(equation, dynamic, settings):
    terms = equation.split("->")[0].split(",")
    shapes = [[SIZES[label] for label in term] for term in terms]
    rank = np.einsum(equation, *map(np.zeros, shapes)).ndim
    result = rewritten(einsum(equation, terms if dynamic else shapes, rank), **settings)
    assert not {"Einsum", *settings.get("deny", "").split(",")} & set(result.ops)
    assert_like_numpy(result, equation, shapes)
    for label in sorted(set("".join(terms))) if dynamic else ():
        assert_like_numpy(result, equation, [[SIZES[c] * (c != label) for c in term] for term in terms])
        if terms[0].count(label) == 1:  # Broadcast.
            assert_like_numpy(
                result, equation, [[1 if c == label else SIZES[c] for c in terms[0]], *shapes[1:]]
            )


@pytest.mark.parametrize("dtype", ["int32", "int64", "double"])
def test_an_ellipsis_that_broadcasts(dtype):
    equation, shapes = "...ijk,...kj->...i", [(2, 1, 3, 4, 5), (1, 6, 5, 4)]
    result = lowered(einsum(equation, shapes, 3, dtype), "Einsum")
    assert_like_numpy(result, equation, shapes, np.dtype(dtype))


def test_the_smallest_product_comes_first():
    result = lowered(einsum("ij,jk,k->i", [(30, 20), (20, 40), (40,)], 1), "Einsum")
    assert list(result.model.graph.node[0].input) == ["x1", "x2"]


def test_a_channel_mix_becomes_a_conv():
    text = '(float[1,3,6,5] x) => (float[1,4,6,5] y) { y = Einsum<equation="nctv,cd->ndtv">(x, w) }'
    result = onnxfold.optimize(parse(text, {"w": normal(3, 4)}, opset=17), target="conv-npu", verify=False)
    assert operators(result.model) == ["Conv"]


def test_what_stays():
    model = einsum("abc,dcb->da", [(2, 3, 4), (5, 4, 3)], 2)
    assert "lacks MatMul" in why_left(model, "Einsum,MatMul,Mul")
    assert "runtimes differ" in why_left(einsum("aB,Bc,cD", [(2, 2)] * 3, 2), "Einsum")


def test_transposed_weights_reach_a_conv_too():
    model = parse(
        '(float[2,3] x) => (float[2,4] y) { y = Einsum<equation="nc,dc->nd">(x, w) }', {"w": normal(4, 3)}
    )
    assert "Conv" in lowered(model, "Einsum,MatMul,Gemm").ops
