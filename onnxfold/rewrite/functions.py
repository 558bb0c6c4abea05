"""Expand a call into the body of its function, be it the model's own or a schema's, and drop idle ones."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto

from onnxfold.ir import Model, Node, Value
from onnxfold.ir.from_proto import GraphReader
from onnxfold.ir.model import FunctionKey, canonical_domain, function_key, walk_protos
from onnxfold.ir.operators import operator
from onnxfold.ir.to_proto import GraphWriter
from onnxfold.rewrite.builder import Builder
from onnxfold.rewrite.context import Context


def expand_call(call: Node, function: FunctionProto, build: Builder) -> dict[Value, Value] | str:
    """Stage the function's body in the call's place; or say why that would change its meaning."""
    if call.subgraphs:
        return "it passes a graph as an attribute"
    if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
        return "it does not match its function's signature"
    body = GraphProto(node=function.node, output=[ValueInfoProto(name=name) for name in function.output])
    nodes = list(walk_protos(body.node))
    if clash := _opset_clash(function, nodes, build.model):
        return clash
    arguments = _attribute_arguments(call, function)
    for node in nodes:
        _bind_attributes(node, arguments)
    missing = [Value("", call.graph)] * (len(function.input) - len(call.inputs))
    scope = dict(zip(function.input, call.inputs + missing, strict=True))
    results = build.inline(GraphReader(build.model).read(body, [scope]), {})
    return {old: new for old, new in zip(call.outputs, results, strict=False) if old.uses}


def _opset_clash(function: FunctionProto, nodes: list[NodeProto], model: Model) -> str | None:
    imports = {canonical_domain(entry.domain): entry.version for entry in function.opset_import}
    for node in nodes:
        domain = canonical_domain(node.domain)
        theirs, ours = imports.get(domain), model.opsets.get(domain)
        if ours is None:
            return f"the model does not import the domain {domain!r}, which the function uses"
        if theirs not in (None, ours) and (domain, node.op_type, node.overload) not in model.functions:
            assert theirs is not None
            if operator(domain, node.op_type, theirs).version != operator(domain, node.op_type, ours).version:
                return f"its {node.op_type} is of opset {theirs}, and differs at the model's opset {ours}"
    return None


def _attribute_arguments(call: Node, function: FunctionProto) -> dict[str, AttributeProto]:
    specs = call.operator.schema.attributes if call.operator.schema else {}
    arguments = {name: spec.default_value for name, spec in specs.items() if spec.default_value.type}
    proto = NodeProto()
    GraphWriter().node(call, proto)
    return arguments | {item.name: item for item in [*function.attribute_proto, *proto.attribute]}


def _bind_attributes(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> None:
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        if attribute.ref_attr_name in arguments:
            name = attribute.name
            attribute.CopyFrom(arguments[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]


def drop_uncalled_functions(context: Context) -> None:
    model = context.model
    if not model.functions:
        return
    called = _called_functions(model)
    imported = {canonical_domain(entry.domain) for entry in model.proto.opset_import}
    gone = {key[0] for key in model.functions.keys() - called} | (model.opsets.keys() - imported)
    model.functions = {key: function for key, function in model.functions.items() if key in called}
    in_use = {canonical_domain(node.operator.domain) for node in model.graph.all_nodes()}
    in_use.update(entry.domain for function in model.functions.values() for entry in function.opset_import)
    for domain in gone - in_use - {""}:
        model.opsets.pop(domain, None)


def _called_functions(model: Model) -> set[FunctionKey]:
    nodes = model.graph.all_nodes()
    pending: list[NodeProto] = [node.proto for node in nodes if node.proto and model.function_of(node)]
    called: set[FunctionKey] = set()
    while pending:
        key = function_key(pending.pop())
        if key in model.functions and key not in called:
            called.add(key)
            pending.extend(walk_protos(model.functions[key].node))
    return called
