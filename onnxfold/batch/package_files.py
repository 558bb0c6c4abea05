"""Tell a model's package by its files, and which of them its client needs."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HIDDEN = "hidden"
OTHER_WEIGHTS = "another framework's weights"
LEFTOVER = "left by training or tools"

_MARKERS = (
    "genai_config.json", "generation_config.json", "merges.txt", "model_index.json", "modules.json",
    "preprocessor_config.json", "processor_config.json", "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "tokens.txt", "vocab.json", "vocab.txt",
)  # fmt: skip
# Any project may have a config.json. That of a model has one of these.
_MODEL_KEYS = frozenset({
    "_class_name", "_name_or_path", "architecture", "architectures", "model_type", "transformers.js_config",
    "transformers_version",
})  # fmt: skip
_LARGEST_CONFIG = 16 * 2**20

_OTHER_WEIGHTS = re.compile(
    r""".*\.(caffemodel|ckpt|engine|ggml|gguf|h5|hdf5|keras|litertlm|mlmodel|mlmodelc|mlpackage|mnn|msgpack|nemo
            |ort|ot|pb|pdiparams|pdmodel|pdparams|plan|pt|pte|pth|rknn|safetensors|tflite|torchscript|trt)
       (\.index(\.\w+)?\.json|\.index|\.meta|\.data-\d+-of-\d+)?
      |(.*pytorch_model|adapter_model|ggml|openvino|model\b|weights?\b).*\.bin(\.index(\.\w+)?\.json)?
      |openvino.*\.xml|.*\.ncnn\.(bin|param)|(.*_)?saved_model""",
    re.VERBOSE | re.IGNORECASE,
)
_LEFTOVERS = re.compile(
    r"__pycache__|node_modules|wandb|checkpoint-\d+|events\.out\.tfevents\..*|(optimizer|scheduler|training_args)\.bin"
)


def read_config(path: Path) -> Any:
    """Return None for what no client could read either."""
    try:
        if path.is_file() and path.stat().st_size <= _LARGEST_CONFIG:
            return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        pass
    return None


def is_package(folder: Path) -> bool:
    if any(os.path.isfile(folder / name) for name in _MARKERS):
        return True
    config = read_config(folder / "config.json")
    return isinstance(config, dict) and not _MODEL_KEYS.isdisjoint(config)


def package_of(model: Path, root: Path) -> Path | None:
    """Return the outermost package at or below the root. It holds the model, its folder, or `onnx/` above."""
    parts = model.relative_to(root).parts[:-1]
    for depth in range(len(parts) + 1):
        is_near = depth >= len(parts) - 1 or parts[depth] == "onnx"
        if is_near and is_package(folder := root.joinpath(*parts[:depth])):
            return folder
    return None


def why_needless(path: Path) -> str | None:
    """Judge a file or a folder by its name. What is not known is kept, since a client may need it."""
    if path.name.startswith("."):
        return HIDDEN
    if _LEFTOVERS.fullmatch(path.name) or os.path.isfile(path / "pyvenv.cfg"):
        return LEFTOVER
    # OpenVINO and ncnn keep a graph and its weights under one stem.
    partners = {".bin": (".xml", ".param"), ".xml": (".bin",), ".param": (".bin",)}.get(path.suffix, ())
    is_paired = any(os.path.lexists(path.with_suffix(suffix)) for suffix in partners)
    return OTHER_WEIGHTS if is_paired or _OTHER_WEIGHTS.fullmatch(path.name) else None


def named_by_configs(folder: Path) -> set[Path]:
    """Return the files that a client loads because a config here says so, whatever their kind."""
    named = {folder / name for name in _file_names(read_config(folder / "genai_config.json"))}
    # sentence-transformers runs only its first module in ONNX. A Dense one after it loads its own weights.
    modules = read_config(folder / "modules.json")
    for module in modules[1:] if isinstance(modules, list) else ():
        if isinstance(module, dict) and isinstance(module.get("path"), str) and module["path"]:
            weights = (folder / module["path"] / name for name in ("model.safetensors", "pytorch_model.bin"))
            named.update([file for file in weights if os.path.isfile(file)][:1])
    return named


def _file_names(config: Any) -> Iterator[str]:
    pending = [config]
    for item in pending:
        if isinstance(item, dict):
            yield from (v for key, v in item.items() if key.endswith("filename") and isinstance(v, str))
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)


def with_weight_counts(config: Any, counts: dict[str, int]) -> bytes | None:
    """Return a config.json that tells transformers.js each model's number of weight files, if that changed.

    It fetches just that many, as NAME.onnx_data, NAME.onnx_data_1 and so on.
    """
    section = config.get("transformers.js_config") if isinstance(config, dict) else None
    if not isinstance(section, dict):
        return None
    stated = section.get("use_external_data_format") or 0
    if isinstance(stated, dict):
        old = {name: stated.get(name, stated.get(_base_name(name, stated), 0)) for name in counts}
    else:
        old, stated = dict.fromkeys(counts, stated), {}
    if old == counts:
        return None
    section = section | {"use_external_data_format": stated | counts}
    return f"{json.dumps(config | {'transformers.js_config': section}, indent=2)}\n".encode()


def _base_name(name: str, stated: dict[str, Any]) -> str:
    """A key may leave out the precision, as `model` stands for `model_q4.onnx` too."""
    return max((key for key in stated if name.startswith((f"{key}.", f"{key}_"))), key=len, default=name)
