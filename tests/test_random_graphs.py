import pytest

from scripts.random_graphs.trial import IS_OLD_RUNTIME, try_seed


@pytest.mark.parametrize(
    ("seeds", "options"),
    [
        (range(100), {}),
        (range(100, 200), {}),
        (range(200, 300), {}),
        (range(300, 350), {"opset": 21 if IS_OLD_RUNTIME else 23}),
        (range(350, 400), {"enable": ["matmul-to-conv", "lower-qdq", "lower-batchnorm"]}),
    ],
)
def test_random_graphs_keep_their_outputs(seeds, options):
    outcomes = {seed: try_seed(seed, **options) for seed in seeds}
    assert {seed: outcome.fault for seed, outcome in outcomes.items() if outcome.fault} == {}
    assert sum(bool(outcome.rules) for outcome in outcomes.values()) > 0.7 * len(seeds)
