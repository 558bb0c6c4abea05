"""The first layers of two models, which can be compared where the whole is too slow or too chaotic.

Only they see an input's own values: after two learned layers nothing is whole, flat or at a bound.
"""

from __future__ import annotations

from functools import cached_property

from onnxfold.runtimes import Values
from onnxfold.verification.probes.model import ModelUnderTest, ProbeSession
from onnxfold.verification.tolerance import Tolerances


class Heads:
    """Both models, cut after the last tensors within `depth` learned layers that agree on `feed`.

    `outputs` is empty if there is none. Making one raises RunError if a head does not run.
    """

    def __init__(
        self,
        source: ModelUnderTest,
        candidate: ModelUnderTest,
        depth: int,
        feed: Values,
        tolerances: Tolerances,
    ) -> None:
        flow = source.flow
        shared = [
            name
            for name in flow.parents
            if flow.depth[name] <= depth and name in candidate.flow.parents and name not in flow.containers
        ]
        want, got = (s.up_to(shared).fetch(feed, shared) if shared else {} for s in (source, candidate))
        # Another tool may have given a name other contents.
        agreeing = [n for n in want if n in got and tolerances.agree(flow, n, want[n], got[n])]
        inner = flow.above(agreeing) - {info.name for info in source.proto.graph.output}
        self.outputs = [name for name in agreeing if name not in inner]
        self.source, self.candidate = source.up_to(self.outputs), candidate.up_to(self.outputs)

    @cached_property
    def sessions(self) -> tuple[ProbeSession, ProbeSession]:
        return self.source.session(), self.candidate.session()
