import random

import numpy as np
import pytest

from tests.support import assert_same, check, make_feed, normal, parse, rewritten, run

ONLY = {"only": ["simplify-einsum", "fold-constants", "merge-layout"]}


def einsum(equation, *shapes, rank, weights=None):
    names = "ab"[: len(shapes)]
    inputs = [f"float[{shape}] {name}" for name, shape in zip(names, shapes, strict=True) if shape]
    result = f"float[{','.join('?' * rank)}]" if rank else "float"
    node = f'y = Einsum<equation="{equation}">({", ".join(names)})'
    return parse(f"({', '.join(inputs)}) => ({result} y) {{ {node} }}", weights)


@pytest.mark.parametrize(
    ("equation", "shapes", "rank", "ops"),
    [
        ("bhij,bhjd->bhid", ["N,2,5,6", "N,2,6,4"], 4, ["MatMul"]),
        ("bhjd, bhij -> bhid", ["N,2,6,4", "N,2,5,6"], 4, ["MatMul"]),
        ("bhid,bhjd->bhij", ["N,2,T,4", "N,2,S,4"], 4, ["Transpose", "MatMul"]),
        ("...ij,...jk", ["N,2,5,6", "N,2,6,4"], 4, ["MatMul"]),
        ("...j,jk->...k", ["N,T,6", "6,4"], 3, ["MatMul"]),
        ("ij,j->i", ["3,6", "6"], 1, ["MatMul"]),
        ("i,i", ["6", "6"], 0, ["MatMul"]),
        ("i,j->ij", ["T", "4"], 2, ["Unsqueeze", "Mul"]),
        ("ijk->kij", ["N,3,4"], 3, ["Transpose"]),
        ("ijk->ik", ["N,3,4"], 2, ["ReduceSum"]),
        ("ii->i", ["3,3"], 1, ["Einsum"]),
        ("ij,jk->k", ["3,4", "4,5"], 1, ["Einsum"]),
        ("ij,jk->ik", ["3,1", "4,5"], 2, ["Einsum"]),
        ("ij,jk->ik", ["3,T", "T,5"], 2, ["Einsum"]),
        ("bihd,bjhd->bhij", ["2,5,3,4", "2,6,3,4"], 4, ["Einsum"]),
    ],
)
def test_einsum_becomes_what_it_is(equation, shapes, rank, ops):
    assert check(einsum(equation, *shapes, rank=rank), **ONLY).ops == ops


def test_weights_are_transposed_beforehand():
    model = einsum("btc,dc->btd", "N,T,6", "", rank=3, weights={"b": normal(4, 6)})
    assert check(model, **ONLY).ops == ["MatMul"]


def test_random_products_agree_with_numpy_on_empty_batches_too():
    rng, sizes, fired = random.Random(0), {"n": "N", "i": "2", "j": "3", "k": "4", "u": "1"}, 0
    for _ in range(150):
        terms = ["".join(rng.sample(list(sizes), rng.randint(1, 3))) for _ in range(2)]
        labels = sorted(set("".join(terms)))
        result = "".join(rng.sample(labels, len(labels) - rng.randint(0, 1)))
        equation = f"{','.join(terms)}->{result}"
        model = einsum(equation, *[",".join(map(sizes.get, term)) for term in terms], rank=len(result))
        if "Einsum" not in (done := rewritten(model, **ONLY)).ops:
            fired += 1
            for feed in (make_feed(model, N=5), make_feed(model, N=0)):
                assert_same([np.asarray(np.einsum(equation, *feed.values()))], run(done.model, feed))
    assert fired > 30
