"""Keep generated inputs that the model does not allow away from a provider.

Other providers validate less than the CPU. CUDA's GRU takes a state of another batch and reads past its
end, so the source differs from itself, and one bad index can spoil the device for the whole process.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onnx import ModelProto

from onnxfold.runtimes import Values
from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.verification.probes.model import ModelUnderTest


class Admission:
    """Raises RunError if the source does not load on the CPU."""

    def __init__(self, source: ModelProto, folder: str | None, custom_ops: Sequence[Path]) -> None:
        self._session = ModelUnderTest(source, folder, OnnxRuntime(custom_ops=custom_ops)).session()
        self.has_admitted = False

    def admit(self, feed: Values, seconds: float) -> None:
        """Raises the CPU's RunError, from which the search learns a feed that fits."""
        self._session.run(feed, list(self._session.outputs), seconds)
        self.has_admitted = True
