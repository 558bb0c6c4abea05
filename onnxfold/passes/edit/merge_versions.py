"""Bring two models to one opset of each domain, one IR version and one set of functions."""

from __future__ import annotations

from onnxfold.errors import GateError, OptionError
from onnxfold.ir import Model
from onnxfold.ir.model import canonical_domain
from onnxfold.ir.operators import operator
from onnxfold.passes import load_topics
from onnxfold.passes.common.opset_options import OpsetOptions
from onnxfold.rewrite import Plan, Selected, rewrite
from onnxfold.rewrite.registry import find_pass

_IR_WITH_PLAIN_INITIALIZERS = 4


def align_versions(first: Model, second: Model) -> None:
    """The first model gets the imports and the functions of both."""
    for model in (first, second):
        if model.proto.training_info:
            raise OptionError("a model with training graphs cannot be merged.")
        rewrite(model, Plan([Selected(find_pass("inline-functions"))]))
    if first.opset and second.opset and first.opset != second.opset:
        _align_default_domain(*sorted((first, second), key=lambda model: model.opset))
    for domain in sorted((first.opsets.keys() & second.opsets.keys()) - {""}):
        _raise_domain(domain, *sorted((first, second), key=lambda model: model.opsets[domain]))
    for key, function in second.functions.items():
        if first.functions.setdefault(key, function) != function:
            raise OptionError(f"the models have different functions {key[1]!r}, which cannot be inlined.")
    first.opsets = second.opsets | first.opsets
    first.ir_version = max(first.ir_version, second.ir_version, _IR_WITH_PLAIN_INITIALIZERS)


def _align_default_domain(older: Model, newer: Model) -> None:
    """The older one rises as far as it still runs, and the newer one comes down the rest of the way."""
    load_topics("convert")
    try:
        for model, other in ((older, newer), (newer, older)):
            if model.opset != other.opset:
                rewrite(model, Plan([Selected(find_pass("convert-opset"), OpsetOptions(opset=other.opset))]))
    except GateError as error:
        raise OptionError(f"the models have no opset in common. {error}") from None


def _raise_domain(domain: str, older: Model, newer: Model) -> None:
    """Nothing converts these domains, so each node must also be one of the newer version."""
    version = newer.opsets[domain]
    for node in older.graph.all_nodes() if older.opsets[domain] != version else ():
        if canonical_domain(node.operator.domain) != domain or older.function_of(node):
            continue
        schema = operator(domain, node.operator.name, version, False).schema
        if schema is None or schema.deprecated or not node.attributes.keys() <= schema.attributes.keys():
            raise OptionError(
                f"the models import {domain} at versions {older.opsets[domain]} and {version}, and "
                f"{node.operator.name} {node.label!r} is not known to mean the same at {version}."
            )
    older.opsets[domain] = version
