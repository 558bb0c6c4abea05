"""The samples that the search uses, those that judge it, and how far they can be trusted."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from typing import Literal

import numpy as np

from onnxfold.errors import OptionError
from onnxfold.ir import dtypes
from onnxfold.pipeline.quantization.messages import Job, NothingFitsError
from onnxfold.runtimes import RunError, Runtime, Values
from onnxfold.tuples import NamedTuple
from onnxfold.verification import EQUAL, InterfaceEdits
from onnxfold.verification.acceptance import limit_of
from onnxfold.verification.check import CheckSetup
from onnxfold.verification.inputs import user_data
from onnxfold.verification.inputs.feeds import FeedSpec
from onnxfold.verification.inputs.search import Search
from onnxfold.verification.inputs.signature import InputInfo, declared_dims
from onnxfold.verification.probes import taps
from onnxfold.verification.probes.model import read_proto
from onnxfold.verification.reference import Reference

ENOUGH = 8
_SMALLEST_VOCABULARY = 1000
_SENTENCE = 48  # Tokens in a generated sample.


class Samples(NamedTuple):
    feeds: list[Values]
    # Random tokens predict the error on text. Any other noise can be hopeful by a factor of fifty.
    kind: Literal["real", "tokens", "noise"]


def given_feeds(job: Job) -> list[Values]:
    """Return the user's distinct feeds. One that stood twice could judge a search that had used it."""
    if job.check.data is None:
        return []
    graph = read_proto(job.exact, allow_outside_weights=False)[0].graph
    inputs, stored = user_data.declared_inputs(graph.input), {tensor.name for tensor in graph.initializer}
    try:
        feeds = user_data.read_feeds(job.check.data, inputs, [name for name in inputs if name not in stored])
    except OptionError as error:
        raise NothingFitsError(f"the data does not fit it ({str(error).rstrip('.')})") from None
    for feed in feeds.values():
        feed |= {n: value.astype(np.float32) for n, value in feed.items() if taps.lacks_numpy_type(inputs[n])}
    return _distinct(feeds.values())


def split_batches(job: Job, feeds: list[Values]) -> list[Values]:
    """Cut a few feeds along their first axis, where that is open and the same for all inputs."""
    graph = read_proto(job.exact, allow_outside_weights=False)[0].graph
    batched = [info.name for info in graph.input if isinstance((declared_dims(info.type) or [0])[0], str)]
    pieces: list[Values] = []
    for feed in feeds:
        arrays = {name: feed[name] for name in batched if isinstance(feed.get(name), np.ndarray)}
        sizes = {len(array) for array in arrays.values()}
        count = max(min(sizes.pop(), -(-ENOUGH // len(feeds))), 1) if len(sizes) == 1 else 1
        parts = {name: np.array_split(array, count) for name, array in arrays.items()}
        pieces += [feed | {name: part[at] for name, part in parts.items()} for at in range(count)]
    return _distinct(pieces)


def shuffled(feeds: list[Values]) -> list[Values]:
    """Order them so that any start spans the data, and the even and the odd places each get every kind.

    Data may be sorted, or alternate as prompts and steps do.
    """
    pairs = sorted(range(0, len(feeds), 2), key=lambda at: f"{at:032b}"[::-1])
    pairs.sort(key=lambda at: at + 1 == len(feeds))
    return [feed for at in pairs for feed in feeds[at : at + 2][:: -1 if at.bit_count() % 2 else 1]]


def _distinct(feeds: Iterable[Values]) -> list[Values]:
    def key(feed: Values) -> bytes:
        contents = [
            (value.shape, value.tobytes())
            if isinstance(value, np.ndarray) and value.dtype != object
            else value
            for _, value in sorted(feed.items())
        ]
        return sha256(pickle.dumps(contents)).digest()

    return list({key(feed): feed for feed in feeds}.values())


def generated_samples(job: Job, runtime: Runtime) -> Samples:
    options = replace(job.check, data=None)
    setup = CheckSetup(job.exact, options, InterfaceEdits(), EQUAL._replace(extremes=False), False)
    try:
        reference = Reference(setup, runtime)
    except RunError as error:
        raise NothingFitsError(f"it ran on no generated input, so give --data; it stops at {error}") from None
    search = reference.search
    if search is None or reference.stubs.operators:
        raise NothingFitsError(f"onnxruntime cannot run {', '.join(reference.stubs.operators)} to measure it")
    flow = reference.source.flow
    is_squashed = any(name in flow.squashed for name in reference.outputs if limit_of(job.budget, name))
    takes_tokens = _takes_tokens(search.signature.inputs) and not is_squashed
    paths = {case.taken: case.spec for case in reversed(search.cases) if case.spec}
    specs = [_as_sentence(search, spec) if takes_tokens else spec for spec in reversed(paths.values())]
    draws = range(max(ENOUGH, 2 * len(specs)))
    feeds = [search.maker.make(replace(specs[n // 2 % len(specs)], draw=2 * n)) for n in draws]
    return Samples(feeds, "tokens" if takes_tokens else "noise")


def _as_sentence(search: Search, spec: FeedSpec) -> FeedSpec:
    sizes = search.signature.sizes
    plain = [key for key in search.signature.free if sizes[key].kind == "plain" and not sizes[key].given]
    longer = replace(spec, sizes=spec.sizes | {key: _SENTENCE for key in plain if spec.sizes[key] > 1})
    return longer if search.attempt(longer) else spec


def _takes_tokens(inputs: list[InputInfo]) -> bool:
    """Besides the tokens there may be masks, positions and a cache, but no other numbers."""
    has_words = any(
        (info.role.table_size or 0) >= _SMALLEST_VOCABULARY and not info.role.is_position for info in inputs
    )
    return has_words and all(
        info.dtype not in dtypes.FLOATS or info.role.is_mask or info.role.cache_axis is not None
        for info in inputs
    )
