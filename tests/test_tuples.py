from __future__ import annotations

import pickle

import pytest

from onnxfold.tuples import NamedTuple


class Span(NamedTuple):
    """A stretch of an axis."""

    start: int
    end: int = 10
    step: int = 1

    @property
    def length(self) -> int:
        return (self.end - self.start) // self.step

    @classmethod
    def whole(cls) -> Span:
        return cls(0)


def test_it_has_fields_defaults_and_methods():
    assert Span(2) == (2, 10, 1)
    assert Span.whole()._replace(step=5).length == 2
    assert repr(Span(2, step=3)) == "Span(start=2, end=10, step=3)"
    assert Span.__doc__ == "A stretch of an axis."


def test_it_needs_each_field_without_a_default_and_cannot_change():
    with pytest.raises(TypeError):
        Span()
    with pytest.raises(AttributeError):
        Span(2).start = 3


def test_it_can_go_to_a_worker():
    assert pickle.loads(pickle.dumps(Span(4))).length == 6
