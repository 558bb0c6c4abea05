"""Spell a symbolic shape as the target of a Reshape."""

from __future__ import annotations

from onnxfold.ir import Dim, Shape
from onnxfold.ir.dim import Poly
from onnxfold.ir.dim_bounds import is_nonzero


def with_copies(source: Shape | None, sizes: Shape) -> Shape:
    """Put 0 for each dynamic size that the input has on the same axis."""
    copied = source or ()
    return tuple([
        0 if isinstance(size, Poly) and copied[axis : axis + 1] == (size,) else size
        for axis, size in enumerate(sizes)
    ])  # fmt: skip


def shortest_target(source: Shape | None, wanted: Shape) -> list[Dim]:
    """Return `wanted` with 0 for each size that can be copied, and -1 for one that can be worked out.

    This is for a Reshape without `allowzero`. The sizes that remain, a literal 0 too, are the caller's care.
    """
    target = list(with_copies(source, wanted))
    # A -1 is undecided on a run where another size is 0.
    doubtful = [axis for axis, size in enumerate(wanted) if not is_nonzero(size)]
    open_axes = [axis for axis, size in enumerate(target) if isinstance(size, Poly)]
    for axis in open_axes[::-1]:
        if doubtful in ([], [axis]):
            target[axis] = -1
            break
    return target


def constant_target(source: Shape | None, wanted: Shape | None) -> list[int] | None:
    """Return the constant that reshapes `source` to `wanted` on every run, without `allowzero`."""
    if wanted is None or any(
        size == 0 and (source or ())[i : i + 1] != (0,) for i, size in enumerate(wanted)
    ):
        return None
    target = shortest_target(source, wanted)
    numbers = [size for size in target if not isinstance(size, Poly)]
    return numbers if len(numbers) == len(target) else None


def expand_factors(source: Shape, result: Shape) -> Shape:
    padded = (1,) * (len(result) - len(source)) + source
    return tuple(1 if had == size else size for had, size in zip(padded, result, strict=True))
