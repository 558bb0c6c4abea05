"""Which operators a rewrite may bring in."""

from __future__ import annotations

from onnxfold.rewrite import Builder


def can_use(build: Builder, *operators: str) -> bool:
    """Tell whether the opset has these operators, and the target too if there is one."""
    target = build.context.target
    return all(build.has(op) and (target is None or target.has(op)) for op in operators)
