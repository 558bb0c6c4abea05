"""Hold an edited or merged model to the files that it was made from. Only numpy stands between them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper

from onnxfold.ir import dtypes
from onnxfold.runtimes import RunError, Values
from onnxfold.settings.ports import Port
from onnxfold.verification.inputs.mapping import caller_output, source_input
from onnxfold.verification.inputs.search import Case
from onnxfold.verification.options import Origin, Part
from onnxfold.verification.probes import taps
from onnxfold.verification.probes.model import ProbeSession, read_proto
from onnxfold.verification.probes.protos import copy_of, names_read, prune, rename_results
from onnxfold.verification.reference import Reference
from onnxfold.verification.tolerance import Tolerances
from onnxfold.verification.verdict import Verdict


class OriginComparison:
    """Making one runs the origin on each feed of the reference.

    Where the two agree, the origin's outputs replace the reference's, so candidates are compared with them.
    """

    def __init__(self, reference: Reference, origin: Origin) -> None:
        self._reference, self._origin = reference, origin
        self._label = "the source" if len(origin.parts) == 1 else "the two models run in turn"
        self._runners = [_Runner(reference, part) for part in origin.parts]
        self._fault = self._doubt = ""
        self._count, self._is_loaded, refusal = 0, False, None
        for case in reference.cases:
            try:
                self._hold(case, self._outputs(case.feed))
            except RunError as error:  # A part may declare sizes that its nodes do not need.
                refusal = refusal or error
        if not self._count:
            self._doubt = f"{self._label} took none of the inputs tried: {refusal}"
        self._runners = []  # Lets go of the weights.

    def added_to(self, verdict: Verdict) -> Verdict:
        if self._fault:
            return Verdict("mismatch", self._fault)
        if verdict.status != "verified":
            return verdict
        if self._doubt:
            return verdict._replace(status="unverified", reason=self._doubt)
        how = ", with inputs and outputs converted by numpy" if any(self._origin.ports) else ""
        line = f"{self._count} of the runs against {self._label}{how}"
        return verdict._replace(covered=(*verdict.covered, line))

    def _outputs(self, feed: Values) -> Values:
        origin, reference = self._origin, self._reference
        inputs, outputs = ({port.new_name: port for port in side.values()} for side in origin.ports)
        values = dict(origin.pins)
        for name, value in feed.items():
            port = inputs.get(name, Port(name, name))
            values[port.name] = source_input(port, value)
        ports = [outputs.get(name, Port(name, name)) for name in dict.fromkeys(reference.interface_outputs)]
        if not self._is_loaded:
            wanted = {port.name for port in ports}
            for runner in reversed(self._runners):
                wanted |= runner.load(values, wanted)
            self._is_loaded = True
        for runner in self._runners:
            values |= runner.run(values)
        return {n: caller_output(p, values[p.name]) for n, p in zip(reference.outputs, ports, strict=True)}

    def _hold(self, case: Case, outputs: Values) -> None:
        self._count += 1
        source, tolerances = self._reference.source, Tolerances(self._reference.setup.options)
        ports = [port for side in self._origin.ports for port in side.values()]
        # Another opset may mean other kernels, and the CPU skips some roundings to float16.
        may_round = len(self._origin.parts) > 1 or any("float16" in (p.dtype, p.new_dtype) for p in ports)
        for name, want in outputs.items():
            tolerance = tolerances.of(source.flow, name)
            gap = tolerance.gap(want, case.outputs[name])
            if gap.peak <= tolerance.limit(want):
                case.outputs[name] = want
                continue
            words = f"against {self._label}, the output {name!r} has {gap}"
            is_stepped = name in source.flow.steps.keys() | source.flow.below(source.flow.steps)
            if source.random_nodes:
                self._doubt = f"the model draws random numbers, and {words}"
            elif may_round and is_stepped and np.isfinite(gap.peak) and not tolerances.is_strict:
                self._doubt = f"a step may magnify rounding, and {words}"
            else:
                self._fault = self._fault or words


class _Runner:
    """Runs what is needed of one part. Values come and go under the names that the whole has for them."""

    def __init__(self, reference: Reference, part: Part) -> None:
        self._reference, self._names, self._links = reference, part.names, part.links
        self._proto, self._folder = read_proto(part.path, reference.setup.options.allow_outside_weights)
        self._session: ProbeSession | None = None
        self._inputs: list[str] = []
        self._outputs: list[str] = []

    def _outer(self, name: str) -> str:
        return self._names.get(name, name)

    def load(self, given: Values, wanted: Collection[str]) -> set[str]:
        """Load what lies between the given values and the wanted ones. Return those that it is fed with."""
        proto, whole = copy_of(self._proto), self._proto.graph
        graph = proto.graph
        computed = [name for node in graph.node for name in node.output if name]
        stored = [tensor.name for tensor in graph.initializer if tensor.name not in self._links]
        self._outputs = [
            n for n in computed + stored if self._outer(n) in wanted and self._outer(n) not in given
        ]
        cuts = [name for name in computed if self._outer(name) in given]
        declared = {info.name: info for info in whole.output}
        del graph.input[:], graph.output[:], graph.value_info[:]
        graph.output.extend(declared.get(name) or ValueInfoProto(name=name) for name in self._outputs)
        rename_results(graph, {name: name + taps.OWN for name in cuts})
        prune(graph)
        read = {name for node in graph.node for name in names_read(node)}
        graph.input.extend(info for info in whole.input if info.name in read or info.name in stored)
        graph.input.extend(_declaration(name, given[self._outer(name)]) for name in cuts)
        self._inputs = [info.name for info in graph.input]
        if self._outputs:
            self._session = self._reference.under_test(proto, self._folder).session()
        return {outer for name, outer in self._links.items() if name in read or self._outer(name) in wanted}

    def run(self, values: Values) -> Values:
        known = {self._outer(name): values[giver] for name, giver in self._links.items() if giver in values}
        if self._session is None:
            return known
        values = values | known
        feed = {name: values.get(self._outer(name)) for name in self._inputs}
        fetched = {n: n if n in self._session.outputs else taps.as_float(n) for n in self._outputs}
        results = self._session.run(feed, list(fetched.values()), self._reference.run_seconds)
        return known | {self._outer(name): results[key] for name, key in fetched.items()}


def _declaration(name: str, value: Any) -> ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, dtypes.from_numpy(value[0].dtype), None)
    return helper.make_tensor_value_info(name, dtypes.from_numpy(value.dtype), None)
