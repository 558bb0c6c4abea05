"""The one import of onnxruntime, which turns its telemetry off."""

from __future__ import annotations

import os

from onnxfold.errors import UnverifiedError
from onnxfold.installation import repair_advice

__all__ = ["onnxruntime"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read as the library starts, before any call could reach it.
try:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
except (ImportError, AttributeError) as error:  # Uninstalling one build of two leaves an empty package.
    raise UnverifiedError(f"onnxruntime cannot be imported ({error}). {repair_advice()}") from error
