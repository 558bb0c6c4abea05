"""Move Transposes until they cancel, or go into an operator that can read either layout."""

from __future__ import annotations

from onnxfold.ir import Node, Value
from onnxfold.ir.dim_bounds import is_nonzero
from onnxfold.ops.accessors import permutation
from onnxfold.passes.common.users import is_quantized
from onnxfold.passes.common.weights import can_rewrite
from onnxfold.passes.layout.definitions import MOVE
from onnxfold.passes.layout.neighbours import readers_among
from onnxfold.passes.layout.permuting import PERMUTABLE, Permutation
from onnxfold.passes.layout.region_search import convert_region
from onnxfold.passes.layout.routes import inverse
from onnxfold.passes.layout.spelling import follow
from onnxfold.rewrite import Builder, Outcome


@MOVE.rule("Transpose", exact=True)
def move_transposes(node: Node, build: Builder) -> Outcome:
    """The operators between Transposes work on the other layout, where that leaves fewer Transposes."""
    readers, maker = readers_among(node.output, PERMUTABLE), node.inputs[0].made_by(*PERMUTABLE)
    if not (readers or maker) or (perm := permutation(node)) is None or node.inputs[0].const is not None:
        return None
    undone = Permutation(inverse(perm), build)
    if len(node.output.uses) == len(readers) and node.inputs[0].rank == len(perm):
        found = [undone.absorbing(r) for r in readers if r.inputs[0] is node.output and not is_quantized(r)]
        if len(bypasses := [bypass for bypass in found if bypass]) == len(readers):
            return {bypass.end: follow(bypass.route, node.inputs[0], build) for bypass in bypasses}
    if readers and (moved := convert_region(readers, undone, build)):
        return moved
    return None if maker is None else convert_region([maker], Permutation(perm, build), build)


def _swapped_matrix(value: Value) -> Value | None:
    """Return the matrix that this value is the Transpose of."""
    transpose = value.made_by("Transpose")
    if transpose is None or permutation(transpose) != [1, 0] or is_quantized(transpose):
        return None
    return transpose.inputs[0]


def _is_matrix_product(node: Node, build: Builder) -> bool:
    if is_quantized(node):
        return False
    # Before opset 11 a Gemm needs an addend.
    return node.op == "Gemm" or (build.opset >= 11 and all(x.rank == 2 for x in node.inputs))


@MOVE.rule("Gemm", "MatMul", exact=True)
def fold_transpose_into_gemm(node: Node, build: Builder) -> Outcome:
    """A Transpose before a product of matrices becomes Gemm's `transA` or `transB`."""
    sources = [_swapped_matrix(value) for value in node.inputs[:2]]
    if not any(sources) or not _is_matrix_product(node, build):
        return None
    names = ("transA", "transB")
    flags = {name: int(not node.attr(name)) for name, source in zip(names, sources, strict=True) if source}
    inputs = [sources[0] or node.inputs[0], sources[1] or node.inputs[1], *node.inputs[2:]]
    return build.like(node, *inputs, **flags) if node.op == "Gemm" else build.op("Gemm", *inputs, **flags)


@MOVE.rule("Transpose", exact=True)
def fold_transpose_of_gemm(node: Node, build: Builder) -> Outcome:
    """The Transpose of a product of matrices is the product of their Transposes, in the other order."""
    product = node.inputs[0].sole_producer("Gemm", "MatMul")
    if product is None or permutation(node) != [1, 0] or not _is_matrix_product(product, build):
        return None
    (left, right), addend = product.inputs[:2], product.input(2)
    if right.const is not None and build.target.is_slow_at("constant-on-left"):
        return None
    if addend is not None and (addend.const is None or not can_rewrite(addend)):
        return None
    if addend is not None:
        sizes = (1, 1, *(addend.static_shape or ()))[-2:]
        addend = build.derive(lambda array: array.reshape(sizes).T, addend, shape=sizes[::-1])
    flags = {"transA": int(not product.attr("transB")), "transB": int(not product.attr("transA"))}
    if product.op == "Gemm":
        return build.like(product, right, left, addend, **flags)
    return build.op("Gemm", right, left, **flags)


@MOVE.rule("Einsum", exact=True)
def fold_transpose_into_einsum(node: Node, build: Builder) -> Outcome:
    """A Transpose before or after an Einsum reorders the letters of its equation."""
    operands, arrow, result = node.attr("equation").replace(" ", "").partition("->")
    terms = operands.split(",")
    if not arrow or "." in operands or len(terms) != len(node.inputs) or is_quantized(node):
        return None
    if len(terms) == 1 and build.target.has_quirk("einsum-one-operand"):
        return None
    is_filled = all(value.shape is not None and all(map(is_nonzero, value.shape)) for value in node.inputs)
    if not is_filled and build.target.has_quirk("einsum-empty"):
        return None
    inputs, replaced = list(node.inputs), node.output
    for index, value in enumerate(node.inputs):
        transpose = value.sole_producer("Transpose")
        if transpose is not None and (perm := permutation(transpose)) and len(perm) == len(terms[index]):
            terms[index] = "".join(terms[index][axis] for axis in inverse(perm))
            inputs[index] = transpose.inputs[0]
    transpose = node.output.sole_user("Transpose")
    if transpose is not None and (perm := permutation(transpose)) and len(perm) == len(result):
        result, replaced = "".join(result[axis] for axis in perm), transpose.output
    if inputs == node.inputs and replaced is node.output:
        return None
    return {replaced: build.like(node, *inputs, equation=f"{','.join(terms)}->{result}")}
