"""Random recurrent models, and a plain reading of the spec that judges them, one sequence at a time."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
ACTIVATIONS = {
    "Relu": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Affine": lambda x, a, b: a * x + b,
    "LeakyRelu": lambda x, a: np.where(x >= 0, x, a * x),
    "ThresholdedRelu": lambda x, a: np.where(x > a, x, 0),
    "ScaledTanh": lambda x, a, b: a * np.tanh(b * x),
    "HardSigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "Elu": lambda x, a: np.where(x >= 0, x, a * np.expm1(x)),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Softplus": lambda x: np.log1p(np.exp(x)),
}
ALPHAS = {"Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu"}
BETAS = {"Affine", "ScaledTanh", "HardSigmoid"}
INPUTS = ("X", "W", "R", "B", "lengths", "h", "c", "P")


def _functions(op, attributes, directions):
    alphas, betas = iter(attributes.get("activation_alpha", ())), iter(attributes.get("activation_beta", ()))
    for name in attributes.get("activations", DEFAULT_ACTIVATIONS[op] * directions):
        numbers = [next(supply) for supply, takers in ((alphas, ALPHAS), (betas, BETAS)) if name in takers]
        yield lambda x, name=name, numbers=numbers: ACTIVATIONS[name](x, *numbers)


def _step(op, attributes, functions, x, h, c, w, r, b, p):
    limit = attributes.get("clip", np.inf)
    f, g, *_ = [lambda v, act=act: act(np.clip(v, -limit, limit)) for act in [*functions, *functions]]
    wb, rb = np.split(b, 2)
    xs, hs = np.split(w @ x + wb, GATES[op]), np.split(r @ h + rb, GATES[op])
    if op == "RNN":
        return f(xs[0] + hs[0]), c
    if op == "GRU":
        z, reset = f(xs[0] + hs[0]), f(xs[1] + hs[1])
        early = np.split(r, 3)[2] @ (reset * h) + np.split(rb, 3)[2]
        candidate = g(xs[2] + (reset * hs[2] if attributes.get("linear_before_reset") else early))
        return (1 - z) * candidate + z * h, c
    pi, po, pf = np.split(p, 3)
    i = f(xs[0] + hs[0] + pi * c)
    forget = 1 - i if attributes.get("input_forget") else f(xs[2] + hs[2] + pf * c)
    c = forget * c + i * g(xs[3] + hs[3])
    return f(xs[1] + hs[1] + po * c) * functions[2](c), c


def by_the_spec(op, attributes, arrays):
    """Return Y, Y_h and Y_c by name."""
    given = {name: np.asarray(array, np.float64) for name, array in arrays.items()}
    if attributes.get("layout"):
        given |= {name: given[name].swapaxes(0, 1) for name in ("X", "h", "c") if name in given}
    (steps, batch, _), (directions, width, hidden) = given["X"].shape, given["R"].shape
    biases = given.get("B", np.zeros((directions, 2 * width)))
    peepholes = given.get("P", np.zeros((directions, 3 * hidden)))
    functions, count = list(_functions(op, attributes, directions)), len(DEFAULT_ACTIVATIONS[op])
    y, (y_h, y_c) = np.zeros((steps, directions, batch, hidden)), np.zeros((2, directions, batch, hidden))
    for d, n in np.ndindex(directions, batch):
        h, c = (given[name][d, n] if name in given else np.zeros(hidden) for name in "hc")
        times = range(arrays["lengths"][n] if "lengths" in arrays else steps)
        weights = given["W"][d], given["R"][d], biases[d], peepholes[d]
        for t in reversed(times) if d or attributes.get("direction") == "reverse" else times:
            h, c = _step(op, attributes, functions[d * count :][:count], given["X"][t, n], h, c, *weights)
            y[t, d, n], y_h[d, n], y_c[d, n] = h, h, c
    if attributes.get("layout"):
        y, y_h, y_c = y.transpose(2, 0, 1, 3), y_h.swapaxes(0, 1), y_c.swapaxes(0, 1)
    return {"Y": y.astype(np.float32), "Y_h": y_h.astype(np.float32), "Y_c": y_c.astype(np.float32)}


def _random_attributes(rng, op, opset, hidden):
    direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
    attributes = {"hidden_size": hidden, "direction": direction}
    flags = {"GRU": ["linear_before_reset"], "LSTM": ["input_forget"]}.get(op, []) + ["layout"] * (
        opset >= 14
    )
    attributes |= {flag: int(rng.random() < 0.4) for flag in flags}
    if rng.random() < 0.3:
        attributes["clip"] = 0.75
    if rng.random() < 0.5:
        count = len(DEFAULT_ACTIVATIONS[op]) * (2 if direction == "bidirectional" else 1)
        names = attributes["activations"] = rng.choice(list(ACTIVATIONS), count).tolist()
        for key, takers in (("activation_alpha", ALPHAS), ("activation_beta", BETAS)):
            if numbers := [int(rng.integers(1, 11)) / 16 for name in names if name in takers]:
                attributes[key] = numbers
    return attributes


def random_case(seed, dynamic_steps=False):
    """Return a model, its operator and attributes, all its inputs by name, and the feed."""
    rng = np.random.default_rng(seed)
    op, opset = str(rng.choice(list(GATES))), int(rng.choice([7, 8, 9, 10, 11, 13, 14, 18, 22]))
    steps, batch, size, hidden = rng.integers(1, 5, 4).tolist()
    attributes = _random_attributes(rng, op, opset, hidden)
    directions, width = 2 if attributes["direction"] == "bidirectional" else 1, GATES[op] * hidden
    state = (batch, directions, hidden) if attributes.get("layout") else (directions, batch, hidden)
    shapes = {
        "X": (batch, steps, size) if attributes.get("layout") else (steps, batch, size),
        "W": (directions, width, size),
        "R": (directions, width, hidden),
    }
    optional = {"B": (directions, 2 * width), "h": state} | (
        {"c": state, "P": (directions, 3 * hidden)} if op == "LSTM" else {}
    )
    shapes |= {name: shape for name, shape in optional.items() if rng.random() < 0.6}
    arrays = {name: (rng.standard_normal(shape) * 0.6).astype(np.float32) for name, shape in shapes.items()}
    if rng.random() < 0.5:
        arrays["lengths"] = rng.integers(0, steps + 1, batch).astype(np.int32)
    feed = {name: array for name, array in arrays.items() if name == "X" or rng.random() < 0.4}
    declared = {name: list(array.shape) for name, array in feed.items()}
    if dynamic_steps:
        declared["X"][attributes.get("layout", 0)] = "steps"
    if rng.random() < 0.5:
        declared["X"][1 - attributes.get("layout", 0)] = "batch"
    names = ["Y", "Y_h", "Y_c"][: 3 if op == "LSTM" else 2]
    outputs = [name if rng.random() < 0.7 else "" for name in names]
    outputs = outputs if any(outputs) else names
    inputs = [name if name in arrays else "" for name in INPUTS[: 8 if op == "LSTM" else 6]]
    graph = helper.make_graph(
        [helper.make_node(op, inputs, outputs, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), declared[k])
            for k, v in feed.items()
        ],
        [
            helper.make_tensor_value_info(k, TensorProto.FLOAT, [None] * (4 if k == "Y" else 3))
            for k in outputs
            if k
        ],
        [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feed],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    return model, op, attributes, arrays, feed
