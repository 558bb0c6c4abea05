import numpy as np

from tests.support import normal, parse


def conv(x, weight, attributes="", bias=True, after="Identity(c)", result="float", opset=18, **weights):
    """`x` is the input's shape as text, and `weight` the weights or their shape."""
    weight = normal(*weight) if isinstance(weight, tuple) else weight
    kind = "float16" if weight.dtype == np.float16 else "float"
    weights = {"w": weight} | ({"b": normal(len(weight), dtype=weight.dtype)} if bias else {}) | weights
    dims = ",".join("?" * weight.ndim)
    call = f"Conv{f'<{attributes}>' if attributes else ''}(x, w{', b' * bias})"
    text = f"({kind}[{x}] x) => ({result}[{dims}] y) {{ c = {call} y = {after} }}"
    return parse(text, weights, opset=opset)
