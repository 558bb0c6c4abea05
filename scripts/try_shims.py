"""Try every keyword, default value, pass and pattern of the installed onnxsim and onnxslim against the shims.

Needs the `bench` extra. Exits with 1 if a call ends otherwise than docs/switching.md says.
"""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxfold import OptionError, compat
from onnxfold.compat import like_onnxsim, like_onnxslim
from scripts.shim_probes import PROBES, dense_model, probe, shows

# For each keyword, values other than its default.
SIMPLIFY: dict[str, list[Any]] = {
    "check_n": [1],
    "overwrite_input_shapes": [{"x": [3, 8]}, {None: [3, 8]}],
    "input_shapes": [{"x": [3, 8]}],
    "test_input_shapes": [{"x": [1, 8]}],
    "skipped_optimizers": [[]],
    "input_data": [{"x": np.ones((1, 8), np.float32)}],
    "custom_lib": [],  # It needs a compiled library.
    "unused_output": [["z"]],
    "tensor_size_threshold": ["1KB", "0.001 TB"],
    "target_opset_version": [19, "latest"],
    "extra_optimizers": [[]],
    "custom_rewriter": [lambda model: None, lambda model: False, lambda model: model],
    "function_rewrite_rules": [[], [(onnx.FunctionProto(), onnx.FunctionProto())]],
    "check_rtol": [1e-2],
    "check_atol": [1e-2],
    "input_fill": ["ones", "zeros", "arange"],
    "providers": [["CUDAExecutionProvider", ("CPUExecutionProvider", {})]],
    "gemm_fusion_backend": ["unrestricted", "webgpu", "webnn"],
    "profile": [""],
    "ort_profile": [""],
    "output_path": ["simplified.onnx"],
    "external_data_threshold": ["1KB"],
    "certify": [False, True],
    "gradient_precision": ["fp16"],
}
SLIM: dict[str, list[Any]] = {
    "output_model": ["slimmed.onnx"],
    "input_shapes": [["x:3,8"], ["x:-1,8"], {"x": [3, 8]}],
    "inputs": [["a"], ["a:fp32"]],
    "outputs": [["a"], ["y:fp32"], ["y:fp16"]],
    "dtype": ["fp16", "fp32", "float16", "float32", "int8", "uint8"],
    "size_threshold": [1024],
    "model_check_inputs": [["x:1,8"]],
    "skip_optimizations": [[]],
    "skip_fusion_patterns": [[]],
}


class Trial(NamedTuple):
    kind: str
    label: str
    call: Callable[[], object]  # It returns False if the shim took the call and did not honour it.
    may_refuse: bool = False


def keyword_trials(
    shim: Callable[..., Any], defaults: dict[str, Any], samples: dict[str, list[Any]]
) -> Iterator[Trial]:
    kind = f"{shim.__name__} keywords"
    yield Trial(kind, "every default at once", partial(shim, dense_model(), **defaults))
    for name, default in defaults.items():
        if name not in samples and not isinstance(default, bool):
            yield Trial(kind, f"{name} has no sample in this script", lambda: False)
        for value in [default, *samples.get(name, [not default] * isinstance(default, bool))]:
            refused = bool(value) and (name == "function_rewrite_rules" or value in ("int8", "uint8"))
            yield Trial(kind, f"{name}={value!r}", partial(shim, dense_model(), **{name: value}), refused)


def skips(name: str, call: Callable[[onnx.ModelProto, list[str]], Any]) -> bool:
    """Where there is a model that shows a pass at work, the shim must leave its pattern there."""
    if name not in PROBES:
        return call(dense_model(), [name]) is not None
    return shows(name, call(probe(name), [name]))


def trials() -> Iterator[Trial]:
    import onnxsim
    from onnxsim import onnxsim_cpp2py_export as core
    from onnxslim import argparser
    from onnxslim.core import OptimizationSettings
    from onnxslim.core.pattern.registry import DEFAULT_FUSION_PATTERNS

    theirs, ours = (inspect.signature(f).parameters for f in (onnxsim.simplify, compat.simplify))
    positional = [
        [n for n, p in each.items() if p.kind == p.POSITIONAL_OR_KEYWORD] for each in (theirs, ours)
    ]
    yield Trial("simplify keywords", "the order of arguments", lambda: positional[0] == positional[1])
    defaults = {name: each.default for name, each in theirs.items() if name != "model"}
    yield from keyword_trials(compat.simplify, defaults, SIMPLIFY)

    groups = (argparser.OptimizationArguments, argparser.ModificationArguments, argparser.CheckerArguments)
    defaults = dict.fromkeys(["output_model", *argparser.OnnxSlimKwargs.__annotations__])
    defaults |= {name: value for group in groups for name, value in vars(group()).items()}
    yield from keyword_trials(compat.slim, defaults, SLIM)
    yield Trial("slim keywords", "a list of models", lambda: compat.slim([dense_model()], dump_to_disk=True))

    extras = core._list_other_optimizers()  # This registers more of the defaults, so it comes first.

    def skipping(keyword: str) -> Callable[[onnx.ModelProto, list[str]], Any]:
        if keyword == "skipped_optimizers":
            return lambda model, names: compat.simplify(model, skipped_optimizers=names)[0]
        return lambda model, names: compat.slim(model, **{keyword: names})  # type: ignore[arg-type]

    for keyword, names in (
        ("skipped_optimizers", [*core._list_optimizers(), *extras]),
        ("skip_optimizations", OptimizationSettings.keys()),
        ("skip_fusion_patterns", DEFAULT_FUSION_PATTERNS),
    ):
        yield from (Trial(keyword, name, partial(skips, name, skipping(keyword))) for name in names)
    for names, may_refuse in ((core._list_optimizers(), False), (extras, True)):
        for name in names:
            call = partial(compat.simplify, dense_model(), extra_optimizers=[name])
            yield Trial("extra_optimizers", name, call, may_refuse)


def outcome(trial: Trial) -> str:
    with warnings.catch_warnings(record=True) as heard, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        try:
            returned = trial.call()
        except OptionError as error:
            return "refused" if trial.may_refuse and "cannot honour" in str(error) else f"FAILED: {error}"
        except Exception as error:
            return f"FAILED: {type(error).__name__}: {error}"
    if returned is False or (isinstance(returned, tuple) and not returned[1]):
        return "FAILED: not honoured"
    return "taken with a warning" if any("onnxfold" in str(each.message) for each in heard) else "taken"


def _unchecked(optimize: Callable[..., Any], *given: Any, **named: Any) -> Any:
    return optimize(*given, **{"verify": bool(named.get("strict"))} | named)


def main() -> int:
    if "--quick" in sys.argv:  # Without the check, which takes most of the time.
        for shim in (like_onnxsim, like_onnxslim):
            vars(shim)["optimize"] = partial(_unchecked, vars(shim)["optimize"])
        SIMPLIFY["check_n"] = []
    counts: Counter[tuple[str, str]] = Counter()
    home = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        everything = list(trials())
        os.chdir(folder)
        try:
            for trial in everything:
                result = outcome(trial)
                counts[trial.kind, result.partition(":")[0]] += 1
                if result != "taken":
                    print(f"{trial.kind}: {' '.join(trial.label.split())[:80]}: {result}")
        finally:
            os.chdir(home)
    print(*(f"{count:4} {kind}: {result}" for (kind, result), count in counts.items()), sep="\n")
    return int(any(result == "FAILED" for _, result in counts))


if __name__ == "__main__":
    sys.exit(main())
