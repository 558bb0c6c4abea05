"""Many samples leave memory for mapped files, and keep their values."""

import mmap

import numpy as np
import pytest

from onnxfold.verification import spool
from tests.support import normal, parse
from tests.verification.helpers import feeds, status


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    monkeypatch.setattr(spool, "_HELD_BYTES", 10_000)


def test_arrays_keep_their_values_types_and_shapes():
    def sample(seed):
        wide = normal(51, 41, seed=seed)
        return {
            "t": wide.T,
            "h": wide.astype(np.float16),
            "b": np.tile(wide > 0, 3),
            "s": np.array(["a"], object),
        }

    keeper = spool.Spool()
    kept = [keeper.keep(sample(seed)) for seed in range(3)]
    for seed, values in enumerate(kept):
        for name, array in sample(seed).items():
            np.testing.assert_array_equal(values[name], array, strict=True)
    assert [isinstance(values["t"].base, mmap.mmap) for values in kept] == [False, True, True]


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_a_folder_of_samples_is_mapped_and_each_is_compared(tmp_path, kind):
    samples = [np.abs(normal(4000, seed=seed)).astype(kind) for seed in range(5)]
    samples[1][7] = -1
    for number, array in enumerate(samples):
        np.savez(tmp_path / f"{number}.npz", x=array)
    source, other = (parse(f"(float[N] x) => (float[N] y) {{ y = {op}(x) }}") for op in ("Relu", "Abs"))
    assert all(isinstance(feed["x"].base, mmap.mmap) for feed in feeds(source, data=(tmp_path,))[2:])
    assert (status(source, data=(tmp_path,)), status(source, other, data=(tmp_path,))) == (
        "verified",
        "mismatch",
    )
