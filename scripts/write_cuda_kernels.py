"""Write the `cuda` target's kernels from the registry of the installed onnxruntime-gpu. It needs a GPU."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnxfold.target.provider import FORMAT_VERSION, PROVIDERS
from onnxfold.target.target import qualified_name

_OPEN_ENDED = 2**31 - 1
_STANDARD = ("", "ai.onnx.ml")

Types = dict[str, set[str]]


def registered_kernels() -> tuple[str, list[Any]]:
    """`get_all_opkernel_def` would crash without TensorRT, so the provider is loaded as a plugin."""
    import onnxruntime

    onnxruntime.preload_dlls()
    library = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
    onnxruntime.register_execution_provider_library("CUDAExecutionProvider", str(library))
    kernels = onnxruntime.capi._pybind_state.get_registered_ep_kernel_defs("CUDAExecutionProvider")
    return f"onnxruntime-gpu {onnxruntime.__version__}", kernels


def merged(kernels: Iterable[Types]) -> list[Types]:
    """Two kernels that differ in the types of only one parameter are one entry."""
    entries: list[Types] = []
    for kernel in kernels:
        for entry in entries:
            differing = [key for key in kernel if entry.get(key) != kernel[key]]
            if entry.keys() == kernel.keys() and len(differing) <= 1:
                entry.update({key: entry[key] | kernel[key] for key in differing})
                break
        else:
            entries.append(dict(kernel))
    return entries


def table_text(origin: str, kernels: Iterable[Any]) -> str:
    """Return JSON with one operator to a line."""
    groups: dict[tuple[str, int, int], list[Types]] = {}
    for kernel in kernels:
        if kernel.domain in _STANDARD:
            types = {
                key: {name[7:-1] for name in names if name.startswith("tensor(")}
                for key, names in kernel.type_constraints.items()
            }
            first, last = kernel.version_range
            groups.setdefault((qualified_name(kernel.domain, kernel.op_name), first, last), []).append(types)
    rows: dict[str, list[object]] = {}
    for (name, first, last), group in sorted(groups.items()):
        for entry in merged(sorted(group, key=lambda types: str(sorted(map(sorted, types.values()))))):
            listed = {key: " ".join(sorted(entry[key])) for key in sorted(entry)}
            rows.setdefault(name, []).append([first, first if last == _OPEN_ENDED else last, listed])
    lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    head = f'  "version": {FORMAT_VERSION},\n  "origin": {json.dumps(origin)},\n'
    return f'{{\n{head}  "kernels": {{\n{lines}\n  }}\n}}\n'


if __name__ == "__main__":
    (PROVIDERS / "cuda.json").write_text(table_text(*registered_kernels()), encoding="utf-8")
