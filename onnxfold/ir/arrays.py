"""What numpy does too slowly for a short run."""

from __future__ import annotations

import numpy as np

from onnxfold.ir.dtypes import Array


def distinct(*numbers: Array) -> Array:
    """Return the sorted values, each once. `np.unique` imports `numpy.ma`, which takes a tenth of a start."""
    ordered = np.sort(np.concatenate([part.ravel() for part in numbers]))
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
