"""The samples that the search uses, those that judge it, and how far they can be trusted."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from typing import Literal, NamedTuple

import numpy as np

from onnxfold.errors import OptionError
from onnxfold.ir import dtypes
from onnxfold.pipeline.quantization.messages import Job, NothingFitsError
from onnxfold.runtimes import RunError, Runtime, Values
from onnxfold.verification import EQUAL, InterfaceEdits
from onnxfold.verification.acceptance import limit_of
from onnxfold.verification.check import CheckSetup
from onnxfold.verification.inputs import user_data
from onnxfold.verification.inputs.signature import InputInfo, declared_dims
from onnxfold.verification.probes import taps
from onnxfold.verification.probes.model import read_proto
from onnxfold.verification.reference import Reference

ENOUGH = 8
_SMALLEST_VOCABULARY = 1000
_SENTENCE = 48  # Tokens in a generated sample.


class Samples(NamedTuple):
    """Even ones are for the search, and odd ones are held out."""

    feeds: list[Values]
    # Random tokens predict the error on text. Any other noise can be hopeful by a factor of fifty.
    kind: Literal["real", "tokens", "noise"]
    generated: bool  # Those held out too.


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
    setup = CheckSetup(
        job.exact, options, InterfaceEdits(), EQUAL._replace(extremes=False), False, cautious=True
    )
    try:
        reference = Reference(setup, runtime)
    except RunError as error:
        raise NothingFitsError(f"it ran on no generated input, so give --data; it stops at {error}") from None
    search = reference.search
    if search is None or reference.stubs.operators:
        raise NothingFitsError(f"onnxruntime cannot run {', '.join(reference.stubs.operators)} to measure it")
    signature, spec = search.signature, search.base
    flow = reference.source.flow
    is_squashed = any(name in flow.squashed for name in reference.outputs if limit_of(job.budget, name))
    takes_tokens = _takes_tokens(signature.inputs) and not is_squashed
    if takes_tokens:
        plain = [key for key in signature.free if signature.sizes[key].kind == "plain"]
        longer = replace(
            spec, sizes=spec.sizes | {k: _SENTENCE for k in plain if not signature.sizes[k].given}
        )
        spec = longer if search.attempt(longer) else spec
    feeds = [search.maker.make(replace(spec, draw=2 * draw)) for draw in range(ENOUGH)]
    return Samples(feeds, "tokens" if takes_tokens else "noise", generated=True)


def _takes_tokens(inputs: list[InputInfo]) -> bool:
    """Besides the tokens there may be masks, positions and a cache, but no other numbers."""
    has_words = any(
        (info.role.table_size or 0) >= _SMALLEST_VOCABULARY and not info.role.is_position for info in inputs
    )
    return has_words and all(
        info.dtype not in dtypes.FLOATS or info.role.is_mask or info.role.cache_axis is not None
        for info in inputs
    )
