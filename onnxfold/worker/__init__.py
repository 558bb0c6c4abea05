"""An object in a process of its own, so that its crash or hang cannot take the caller along.

Not multiprocessing: that imports the caller's script again, and refuses daemonic parents such as Dask's.
Messages travel as pickles over the worker's own pipes.
"""

from onnxfold.worker.caller import TimeLimitError, Worker, WorkerLostError
from onnxfold.worker.memory import default_memory, machine_bytes
from onnxfold.worker.process import can_fork, started_early
from onnxfold.worker.serving import CHECKER

__all__ = [
    "CHECKER", "TimeLimitError", "Worker", "WorkerLostError", "can_fork", "default_memory",
    "machine_bytes", "started_early",
]  # fmt: skip
