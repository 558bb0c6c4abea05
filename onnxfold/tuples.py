"""`NamedTuple` for a program that defines a hundred of them each time it starts.

That of `typing` compiles each annotation, which is two thirds of its cost. Type checkers still see that one.
"""

from __future__ import annotations

from collections import namedtuple
from typing import TYPE_CHECKING

__all__ = ["NamedTuple"]

if TYPE_CHECKING:
    from typing import NamedTuple
else:

    class _FromAnnotations(type):
        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = list(body["__annotations__"])
            defaults = [body.pop(field) for field in fields[sum(field not in body for field in fields) :]]
            made = namedtuple(name, fields, defaults=defaults)
            for key, member in body.items():
                setattr(made, key, member)
            return made

    class NamedTuple(metaclass=_FromAnnotations):
        """A base for classes in modules that postpone their annotations."""
