"""What tests of rules share: models from ONNX text, the driver, and onnxruntime as the judge."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ir.to_proto import model_to_proto
from onnxfold.passes import load_topics
from onnxfold.pipeline.selection import FLAGS, make_plan
from onnxfold.rewrite import rewrite
from onnxfold.rewrite.log import Log
from onnxfold.settings.layers import options_from
from onnxfold.target import DEFAULT_TARGET

load_topics()

# It takes the forms that a default run avoids for the sake of other runtimes.
ORT_ONLY = replace(DEFAULT_TARGET, portable=False)
SIZES = ((2, 3, 5, 7, 4), (5, 1, 3, 2, 6))


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def parse(text, weights=None, *, opset=18, ir=10, domains=()):
    """Parse `(inputs) => (outputs) <initializers> { nodes }`, and add arrays as initializers."""
    imports = ", ".join([f'"": {opset}', *[f'"{domain}": 1' for domain in domains]])
    model = parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]> g {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items()
    )
    return model


def make_feed(model, variant=0, **dims):
    """Return inputs. Each named dim takes the size given, else one of its own that the variant picks."""
    rng = np.random.default_rng(variant)
    defaults = {tensor.name for tensor in model.graph.initializer}
    feed = {}
    for info in model.graph.input:
        if info.name in defaults:
            continue
        tensor = info.type.tensor_type
        shape = []
        for dim in tensor.shape.dim:
            spare = SIZES[variant % 2][len(dims) % 5]
            shape.append(
                dim.dim_value if dim.HasField("dim_value") else dims.setdefault(dim.dim_param, spare)
            )
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = np.asarray(rng.standard_normal(shape) * 3)
        if dtype.kind == "b":
            values = values > 0 if values.size > 1 else np.full(shape, variant == 0)
        feed[info.name] = np.asarray(np.abs(values) if dtype.kind == "u" else values).astype(dtype)
    return feed


def session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def plain_session(model):
    """Return a session that optimizes, as users' sessions do."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def run(model, feed):
    return session(model).run(None, feed)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def operators(model):
    """Return the operators in order, bodies included and Constant left out."""
    return [node.op_type for node in all_nodes(model.graph) if node.op_type != "Constant"]


@dataclass
class Rewritten:
    model: onnx.ModelProto
    log: Log

    @property
    def ops(self):
        return operators(self.model)

    @property
    def counts(self):
        return Counter(self.ops)

    @property
    def rules(self):
        return self.log.counts_by_rule()

    def rewrites_of(self, pass_name):
        return self.log.counts_by_pass().get(pass_name, 0)

    def weight(self, name):
        return next(numpy_helper.to_array(t) for t in self.model.graph.initializer if t.name == name)


def rewritten(model, *, only=None, enable=(), options=None, **settings):
    """Plan as the product does, and rewrite without the check.

    The keywords are those of `onnxfold.optimize`, but that `options` holds each pass's own, and that a pass
    which a flag turns on may be named. `ranges`, `bans` and a `target` object go straight into the plan.
    """
    direct = {name: settings.pop(name) for name in ("ranges", "bans", "target") if name in settings}
    settings |= {"passes": options, "debug": True, "enable": [name for name in enable if name not in FLAGS]}
    if only is not None:
        settings["only"] = [name for name in only if name not in FLAGS] or "none"
    if "convert-fp16" in (*(only or ()), *enable):
        settings["fp16"] = True
    ir = model_from_proto(model)
    log = rewrite(ir, make_plan(options_from(settings), ir.opset)._replace(**direct))
    return Rewritten(model_to_proto(ir), log)


def assert_same(want, got, rtol=None):
    """Compare outputs: floats against the tensor's own scale, and exactly where `rtol` is 0."""
    if isinstance(want, list):
        assert len(want) == len(got)
        for pair in zip(want, got, strict=True):
            assert_same(*pair, rtol)
    elif isinstance(want, np.ndarray) and want.dtype.kind == "f" and rtol != 0:
        rtol = rtol or (4e-3 if want.dtype == np.float16 else 2e-5)
        scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
        assert (want.dtype, want.shape) == (got.dtype, got.shape)
        np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol * scale)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def check_plainly(model, feeds, **selection):
    """Like `check`, and the result also gives the source's outputs in a session that optimizes."""
    result = check(model, feeds=feeds, **selection)
    for feed in feeds:
        assert_same(run(model, feed), plain_session(result.model).run(None, feed))
    return result


def check(model, *, feeds=None, rtol=None, **selection):
    """Rewrite, and assert a valid model, equal outputs and that a second run finds nothing to do."""
    result = rewritten(model, **selection)
    onnx.checker.check_model(result.model, full_check=True)
    source, optimized = session(model), session(result.model)
    for feed in feeds or [make_feed(model, 0), make_feed(model, 1)]:
        assert_same(source.run(None, feed), optimized.run(None, feed), rtol)
    if not any(rewrite.requested for rewrite in result.log.rewrites):
        again = rewritten(result.model, **selection)
        assert again.ops == result.ops, again.rules
    return result
