"""The source's side of a check: its feeds, its outputs on them, and what they cover."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from onnx import ModelProto, numpy_helper

from onnxfold.errors import OptionError
from onnxfold.io import load_model
from onnxfold.ir import Model, Tensor, dtypes
from onnxfold.runtimes import CPU, MissingOperatorError, RunError, Runtime, Values
from onnxfold.verification.check import AT_ONCE, CheckSetup, IfLost
from onnxfold.verification.diagnose.pairing import MOST_ELEMENTS, Trace
from onnxfold.verification.inputs import user_data
from onnxfold.verification.inputs.admission import Admission
from onnxfold.verification.inputs.edge_cases import EdgeCase, EdgeSearch
from onnxfold.verification.inputs.feeds import FeedMaker, FeedSpec
from onnxfold.verification.inputs.search import Case, MisfitError, Search
from onnxfold.verification.inputs.signature import Signature
from onnxfold.verification.probes import taps
from onnxfold.verification.probes.cost import CostModel, measured_layers
from onnxfold.verification.probes.flow import rounding_of
from onnxfold.verification.probes.model import ModelUnderTest, ProbeSession, read_proto
from onnxfold.verification.probes.protos import all_graphs, copy_of
from onnxfold.verification.probes.randomness import seed_like
from onnxfold.verification.probes.ranges import ranges_on
from onnxfold.verification.probes.stubs import Guess, Stubs
from onnxfold.verification.spool import Spool
from onnxfold.verification.tolerance import Tolerances

_LIGHT_NODES = 2000
_LIGHT_WEIGHTS = 4_000_000  # Elements.
_SMALL_WEIGHTS = 32_000_000
_LISTED_ENTRY = 12  # A session holds an entry of a forest's attributes in the room of so many weights.
_BRIEF_SAMPLES = 4
_BRIEF_SECONDS = 2.0
_BRIEF_ELEMENTS = 15_000_000  # Of inner tensors.
_MOST_OVERRIDDEN = 16_000_000


class Reference:
    """Making one runs the source. Raises RunError if it does not load, or no feed runs."""

    def __init__(
        self, setup: CheckSetup, runtime: Runtime, announce: Callable[[IfLost], None] = lambda _: None
    ) -> None:
        self.setup, self.runtime, self._announce = setup, runtime, announce
        self._note = self._announced = IfLost()
        self._is_at_once = False
        self._run_limit: float | None = None
        self._costs: CostModel | None = None
        self.proto, self._folder = read_proto(setup.source, setup.options.allow_outside_weights)
        self.stored = {tensor.name for tensor in self.proto.graph.initializer}
        self._inputs = user_data.declared_inputs(self.proto.graph.input)
        user_data.check_test_shapes(setup.options.test_shape, self._inputs)
        self._given = self._read_given()
        self.stubs = Stubs()
        self.ignores_value_info = False
        self._admits_all = runtime.provider == CPU or bool(self._given)
        self.search: Search | None = None
        self._session: ProbeSession | None = None
        self._admission: Admission | None = None
        self._trace: tuple[Case, Trace] | None = None
        graphs = all_graphs(self.proto.graph)
        self.nodes = nodes = [node for graph in graphs for node in graph.node]
        tensors = [a.t for node in nodes if node.op_type == "Constant" for a in node.attribute]
        weights = sum(math.prod(t.dims) for t in tensors + [t for graph in graphs for t in graph.initializer])
        self.has_loops = any(node.op_type in ("Loop", "Scan") for node in nodes)
        self._has_few_weights = weights <= _LIGHT_WEIGHTS
        forests = [node for node in nodes if node.op_type.startswith("TreeEnsemble")]
        listed = sum(len(a.floats) + len(a.ints) + len(a.strings) for node in forests for a in node.attribute)
        self._has_small_weights = weights + _LISTED_ENTRY * listed <= _SMALL_WEIGHTS
        self._is_light = self._has_few_weights and len(nodes) * (10 if self.has_loops else 1) <= _LIGHT_NODES
        self._prepare()

    @cached_property
    def weights(self) -> Model:
        """The source with weights that can be read."""
        return load_model(self.setup.source, allow_outside_weights=self.setup.options.allow_outside_weights)

    @property
    def run_seconds(self) -> float:
        """The longest that one run may take. A light model that takes long is in an endless loop."""
        return self.setup.options.check_timeout / (15 if self._has_few_weights else 2)

    @property
    def edge_seconds(self) -> float:
        """The longest that the source may take on an edge case, which can ask for any amount of work."""
        return min(self.run_seconds, 2 + 20 * max(case.seconds for case in self.cases))

    @property
    def _is_roomy(self) -> bool:
        """Whether to spend memory for time. A brief check is part of a run that limits its memory."""
        is_sparing = self.setup.options.check_memory is not None or self.setup.acceptance.brief
        return self._has_small_weights and not is_sparing and self.runtime.provider == CPU

    @property
    def allows_two_at_once(self) -> bool:
        return self._is_roomy and not (self.setup.lost or self.setup.cautious)

    def keep_sessions(self) -> None:
        """One candidate or sample after another asks for the same probes of the source."""
        if self._is_roomy and self.source.kept is None:
            self.source.kept = {}

    def announce(self, note: IfLost) -> None:
        self._announced = note
        self._announce(note._replace(blames_candidate=False, trying=AT_ONCE) if self._is_at_once else note)

    def set_at_once(self, is_at_once: bool) -> None:
        """Say whether another thread is running a model."""
        self._is_at_once = is_at_once
        self.announce(self._announced)

    @contextmanager
    def risking(self, note: IfLost) -> Iterator[None]:
        """Tell the parent what it means if the worker dies within the block."""
        outer, self._note = self._note, note
        self.announce(note)
        try:
            yield
        finally:
            self._note = outer
            self.announce(outer)

    def look_ahead(self) -> None:
        """Work out what every comparison will need."""
        _ = self.edge_cases
        if self.blind:
            _ = self.trace(self.blind[0]).values
        if self.setup.acceptance.rounding:
            _ = self.ranges

    @cached_property
    def blind(self) -> list[Case]:
        """Runs whose insides must be compared: one for each path on which an output never shows much."""
        flow, tolerances = self.source.flow, Tolerances(self.setup.options)
        computed = [name for name in self.outputs if name in flow.parents]
        if not self.branches:  # Else one node may hold much.
            computed = [name for name in computed if not flow.parents.keys().isdisjoint(flow.parents[name])]
        paths: dict[object, list[Case]] = {}
        for case in self.cases:
            paths.setdefault(case.taken, []).append(case)
        return [
            cases[min(1, len(cases) - 1)]  # The second has the larger batch.
            for cases in paths.values()
            if any(all(tolerances.of(flow, n).is_blind(c.outputs[n]) for c in cases[:2]) for n in computed)
        ]

    @cached_property
    def ranges(self) -> dict[str, float]:
        return ranges_on(self.source, [case.feed for case in self.cases])

    def trace(self, case: Case) -> Trace:
        """Only the latest is kept, as one can be large."""
        if self._trace is None or self._trace[0] is not case:
            self._trace = None
            room = _BRIEF_ELEMENTS if self.setup.acceptance.brief else MOST_ELEMENTS
            self._trace = case, Trace(self.source, case.feed, self.outputs, case.is_small, room)
        return self._trace[1]

    @property
    def known(self) -> tuple[Values, Values]:
        """An ordinary feed, and the inner tensors on it that are at hand."""
        if self._trace and any(self._trace[0] is case for case in self.cases[:2]):
            return self._trace[1].feed, self._trace[1].fetched
        return self.cases[0].feed, {}

    @cached_property
    def edge_cases(self) -> list[EdgeCase]:
        """Unusual inputs that the source takes. A candidate runs them in order, from its first draws."""
        setup, search = self.setup, self.search
        edges: list[EdgeCase] = []
        if search is not None and not setup.cautious and not self.stubs.operators:
            self._run_limit = self.edge_seconds
            finder = EdgeSearch(search, self.source, self._attempt_edge)
            sizes = finder.sizes(
                # This kernel divides by zero on an empty batch, which would cost the worker.
                empty=all(node.op_type != "GroupQueryAttention" for node in self.nodes),
                split_names=not setup.edits.trust_dim_names,
                broadcasts=not setup.foreign,  # Another tool may take dims of one name to broadcast alike.
            )
            edges = self._from_first_draws(list(sizes))
            if setup.acceptance.extremes:  # These cost more, and seldom fail, so they seldom run twice.
                runs, is_cut = self._runs, bool(setup.edits.inputs)
                later = [*finder.long_axes(always_whole=is_cut), *finder.values(always_whole=is_cut)]
                is_in_step = self._runs - runs == sum(edge.case is not None for edge in later)
                edges = edges + later if is_in_step else self._from_first_draws(edges + later)
            edges = [edge for edge in edges if edge.kind not in setup.lost]
            self._run_limit = None
        self._session = None  # Lets go of the weights. Few comparisons need more runs.
        return edges

    def _from_first_draws(self, edges: list[EdgeCase]) -> list[EdgeCase]:
        """The runs that were not kept have drawn too, and a candidate will not make those."""
        if not self.source.random_nodes:
            return edges
        self.rewind()
        return [edge._replace(case=edge.case and self._again(edge.case)) for edge in edges]

    def _attempt_edge(self, kind: str, spec: FeedSpec) -> Case | None:
        if self.search is None or kind in self.setup.lost:
            return None
        with self.risking(IfLost(trying=kind)):
            return self.search.attempt(spec)

    def _again(self, case: Case) -> Case | None:
        """With other draws, a run may fail."""
        with suppress(RunError):
            return replace(self.run(case.feed), spec=case.spec)
        return None

    def run(self, feed: Values) -> Case:
        """Run the source. What the candidate takes or returns in place of inner values is fetched too."""
        names = list(dict.fromkeys([*self.outputs, *self.setup.edits.inputs, *self._counter.outputs]))
        names += [name + taps.SIZE for name in self._measured]
        if self._admission is not None:
            self._admission.admit(feed, self._run_limit or self.run_seconds)
        start = time.process_time()
        self._runs += 1
        self._session = self._session or self.source.counting_session(self._measured)[0]
        values = self._session.run(feed, names, self._run_limit or self.run_seconds)
        seconds = time.process_time() - start
        self._check_fit(values)
        counts = self._counter.read(values)
        self._costs = self._costs or CostModel(self.source.ir.graph, feed, values)
        cost, taken = self._costs.of(feed, values, counts), frozenset(filter(counts.get, counts))
        feed = feed | {name: values[name] for name in self.setup.edits.inputs}
        return Case(
            feed, {name: values[name] for name in self.outputs}, taken, cost.seconds, seconds, cost.elements
        )

    def _check_fit(self, values: Values) -> None:
        inputs, fixed = self.setup.edits.inputs, self.setup.edits.fixed_shapes
        pairs = ((n, zip(getattr(values[n], "shape", ()), fixed.get(n, ()), strict=False)) for n in inputs)
        dims = [(name, size, wanted) for name, sizes in pairs for size, wanted in sizes if wanted is not None]
        for fitted, (name, size, wanted) in enumerate(dims):
            if size != wanted:
                raise MisfitError(name, size, wanted, fitted)

    def rewind(self) -> None:
        if self._session is not None:
            self._session.rewind()

    def _prepare(self) -> None:
        """Try the model as it is, then with fewer of its claims, then without what cannot load."""
        first_error: RunError | None = None
        while True:
            try:
                self._load()
                self._find_cases()
                return
            except RunError as error:
                lacking = error.operator if isinstance(error, MissingOperatorError) else None
                first_error = first_error or error
                if self._admission is not None and not self._admission.has_admitted:
                    self._admits_all, first_error = True, None  # Perhaps only the provider runs this model.
                elif lacking and lacking not in self.stubs.operators:
                    self.stubs.operators.append(lacking)
                elif self.stubs.operators and self.stubs.guess < Guess.NONE and not error.exhausted:
                    self.stubs.guess = Guess(self.stubs.guess + 1)
                elif not (self.ignores_value_info or error.exhausted) and self.proto.graph.value_info:
                    self.ignores_value_info = True
                else:
                    raise first_error from None

    def _load(self) -> None:
        self._admission = None
        edits, proto = self.setup.edits, copy_of(self.proto)
        graph = proto.graph
        returned = {info.name for info in graph.output}
        for name in dict.fromkeys([*edits.outputs, *edits.inputs]):
            if name not in returned:
                graph.output.add(name=name)
        self.interface_outputs = list(edits.outputs or [info.name for info in self.proto.graph.output])
        if not self.interface_outputs:
            raise RunError("it has no outputs")
        rare = {info.name for info in graph.output if taps.lacks_numpy_type(info.type)}
        self.outputs = [taps.as_float(name) if name in rare else name for name in self.interface_outputs]
        if self.stubs.operators:
            ModelUnderTest(proto, self._folder, self.runtime).name_nodes()
            self.stubs.plan(copy_of(proto).graph)
            self.outputs += self.stubs.apply(graph)
            dropped = returned - {info.name for info in graph.output}
            self.outputs = [name for name in self.outputs if name not in dropped]
        self.outputs = list(dict.fromkeys(self.outputs))
        self.source = self.under_test(proto, self._folder, is_source=True)
        self.source.name_nodes()
        self._measured = measured_layers(self.source.flow)
        self._session, self._counter = self.source.counting_session(self._measured)
        self.branches, self.opset_ran_as = self._counter.branches, self._session.opset_ran_as
        if not self._admits_all:
            with suppress(RunError):
                self._admission = Admission(self.source.proto, self._folder, self.setup.options.custom_ops)

    def under_test(self, proto: ModelProto, folder: str | None, is_source: bool = False) -> ModelUnderTest:
        """Make a model ready to run in the way that the source is."""
        taps.pass_rare_types_as_floats(proto.graph)
        model = ModelUnderTest(proto, folder, self.runtime, self.setup.options.check_memory)
        if self.ignores_value_info:
            model.forget_value_info()
        if is_source:
            self._random_nodes = model.random_nodes
        seed_like(model.random_nodes, self._random_nodes, self.setup.options.seed)
        return model

    def _find_cases(self) -> None:
        options, edits = self.setup.options, self.setup.edits
        self._runs = 0
        self._costs = None
        self.overriding: Case | None = None
        self.overridden: set[str] = set()
        if self._given and not self.stubs.operators:
            self.cases = list(self._given_cases())
            return
        shapes: dict[str, Sequence[int | None]] = {**edits.fixed_shapes, **options.test_shape}
        pins = {**next(iter(self._given.values()), {}), **edits.pin}
        shapes |= {name: np.shape(value) for name, value in pins.items() if isinstance(value, np.ndarray)}
        model = self.source.ir
        maker = FeedMaker(Signature(model, shapes, edits.dim, options.ports), options.seed, pins)

        is_light = self._is_light and not self.setup.cautious
        self.search = search = Search(
            model, maker, lambda feed: self.run(self._pinned(feed)), is_light, bool(self._measured)
        )
        search.find_basics(edits.test_sizes)
        search.find_branches([] if self.setup.cautious else self.branches)
        # Large values may overflow float16 unseen, which only the comparison of edge cases allows for.
        has_float16 = search.is_light and rounding_of(dtypes.FLOAT16) in self.source.flow.rounding.values()
        search.find_extremes(wide_values=self.setup.acceptance.extremes and not has_float16)
        self.cases = list(search.cases)
        self._add_overriding_case()
        if self.source.random_nodes and self._runs != len(self.cases):
            self.rewind()  # Candidates will make just these runs, so the draws must follow them.
            self.cases = [replace(self.run(case.feed), spec=case.spec) for case in self.cases]
            self.overriding = self.overriding and self.cases[-1]

    def _pinned(self, feed: Values) -> Values:
        """Add the pins of inputs that have a default."""
        pins = self.setup.edits.pin
        kinds = {name: self._inputs[name].tensor_type.elem_type for name in pins if name in self._inputs}
        return feed | {name: np.asarray(pins[name], dtypes.to_numpy(kind)) for name, kind in kinds.items()}

    def _read_given(self) -> dict[str, Values]:
        data, pins = self.setup.options.data, self.setup.edits.pin
        if data is None:
            return {}
        required = [name for name in self._inputs if name not in self.stored and name not in pins]
        feeds = user_data.read_feeds(data, self._inputs, required)
        for origin, feed in feeds.items():
            user_data.check_fixed_dims(origin, feed, self._inputs, self.setup.edits)
            for name, value in feed.items():
                if taps.lacks_numpy_type(self._inputs[name]):
                    feed[name] = value.astype(np.float32)
        return feeds

    def _given_cases(self) -> Iterator[Case]:
        """A brief check takes a few samples that are spread evenly, and fewer of costly ones."""
        given, is_brief = list(self._given.items()), self.setup.acceptance.brief
        most = _BRIEF_SAMPLES * (8 if self.branches else 1)
        if is_brief and len(given) > most:
            given = [given[round(at * (len(given) - 1) / (most - 1))] for at in range(most)]
        seconds, spool = 0.0, Spool()
        for count, (origin, feed) in enumerate(given, 1):
            case = self._run_given(origin, feed)
            yield replace(case, outputs=spool.keep(case.outputs))
            seconds += case.cost
            if is_brief and count > 1 and seconds > _BRIEF_SECONDS:
                return

    def _run_given(self, origin: str, feed: Values) -> Case:
        try:
            return self.run(self._pinned(feed))
        except RunError as error:
            if error.exhausted or (self.proto.graph.value_info and not self.ignores_value_info):
                raise
            raise OptionError(f"{origin}: the model does not run on this data: {error}") from None

    @cached_property
    def overridable(self) -> list[str]:
        edits = self.setup.edits
        if edits.freeze_initializers or self.proto.ir_version < 4:
            return []
        return [name for name in self._inputs if name in self.stored and name not in edits.pin]

    def _add_overriding_case(self) -> None:
        """Feed other values for the initializers that are also inputs, which shows any that was baked in."""
        names = set(self.overridable)
        tensors = {t.name: t for t in self.proto.graph.initializer if t.name in names}
        if not tensors or sum(math.prod(t.dims) for t in tensors.values()) > _MOST_OVERRIDDEN:
            return
        stored = {}
        if any(tensor.external_data for tensor in tensors.values()):
            stored = {value.name: value.stored for value in self.weights.graph.initializers}
        random = np.random.default_rng(self.setup.options.seed)
        floats, scalars, rolled = {}, {}, {}
        for name, tensor in tensors.items():
            lazy = stored.get(name)
            array = lazy.numpy() if isinstance(lazy, Tensor) else numpy_helper.to_array(tensor)
            if array.dtype.kind == "f":  # Small steps upwards keep variances and scales valid.
                floats[name] = np.asarray(
                    array * random.uniform(0.8, 1.2, array.shape) + 0.01 * (array == 0), array.dtype
                )
            elif array.dtype.kind in "bi" and array.size == 1:
                scalars[name] = np.asarray(~array if array.dtype == bool else array + 1, array.dtype)
            elif array.dtype.kind in "biu" and not np.array_equal(moved := np.roll(array, 1), array):
                rolled[name] = moved  # Indices stay valid in another order.
        # Where a run fails, the riskiest group is left out. An empty group would repeat a run.
        attempts = [(rolled, floats | scalars | rolled), (scalars, floats | scalars), (floats, floats)]
        for changes in (changes for riskiest, changes in attempts if riskiest):
            with suppress(RunError):
                self.overriding, self.overridden = self.run(self.cases[0].feed | changes), set(changes)
                self.cases.append(self.overriding)
                return
