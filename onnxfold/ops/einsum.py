"""Read an Einsum's equation, with its ellipsis and its implicit result spelt out."""

from __future__ import annotations

from onnxfold.ir import Node
from onnxfold.tuples import NamedTuple

_FIRST_SPARE_LABEL = 0x100  # Beyond the letters, which are all that an equation may hold.


class Equation(NamedTuple):
    """One label for each axis of each operand and of the result."""

    terms: tuple[str, ...]
    result: str


def equation_of(einsum: Node) -> Equation | None:
    """Return None where a rank is not known, the equation is not valid, or runtimes read it differently."""
    given, arrow, result = einsum.attr("equation", "").replace(" ", "").replace("...", "*").partition("->")
    terms, letters = given.split(","), given.replace(",", "").replace("*", "")
    ranks = [value.rank for value in einsum.inputs if value.rank is not None]
    if not len(terms) == len(ranks) == len(einsum.inputs):
        return None
    if not all(letter.isascii() and letter.isalpha() for letter in letters + result.replace("*", "")):
        return None
    spans = {rank - len(term) + 1 for term, rank in zip(terms, ranks, strict=True) if "*" in term}
    spare = "".join(chr(_FIRST_SPARE_LABEL + axis) for axis in range(max(spans, default=0)))
    if not arrow:
        if letters not in (letters.lower(), letters.upper()):
            return None  # Runtimes disagree on which case comes first.
        result = "*" + "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    # Each ellipsis stands for the same axes, or for none.
    terms = [
        term.replace("*", spare if rank >= len(term) else "") for term, rank in zip(terms, ranks, strict=True)
    ]
    result = result.replace("*", spare)
    if list(map(len, terms)) != ranks or len(set(result)) < len(result) or given.count("*") > len(terms):
        return None
    return Equation(tuple(terms), result) if set(spare) <= set(result) <= set(letters + spare) else None
