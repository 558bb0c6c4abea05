"""Short ways to write the layout tests' models."""

import re

from tests.support import ORT_ONLY, check, normal, operators, parse

END = 2**63 - 1
LAYOUT = (
    "merge-layout", "resolve-sequences", "prune-control-flow", "shorten-attention", "share-splits",
    "move-layout", "flatten-batch", "hoist-from-bodies",
)  # fmt: skip
BASICS = ("remove-no-ops", "merge-constants", "merge-twins", "fold-constants")


def model_of(text, opset=18):
    """Parse a graph in which `{1,2}` is an int64 list, `#3` an int64 scalar and `W[2,3]` random weights."""
    weights = {}

    def named(array):
        weights[f"k{len(weights)}"] = array
        return f"k{len(weights) - 1}"

    def numbers(match):
        return [int(item) for item in match[1].replace("END", str(END)).split(",") if item]

    text = re.sub(r"\{([-\dEND,]+)\}", lambda match: named(numbers(match)), text)
    text = re.sub(r"#(-?\d+)", lambda match: named(int(match[1])), text)
    text = re.sub(r"W\[([\d,]*)\]", lambda match: named(normal(*numbers(match), seed=len(weights))), text)
    return parse(text, weights, opset=opset)


def optimized(text, opset=18, **options):
    """Run the layout passes, and check the result against onnxruntime."""
    return check(model_of(text, opset), only=LAYOUT + BASICS, **{"target": ORT_ONLY, **options})


def ops_after(text, opset=18, **options):
    return " ".join(optimized(text, opset, **options).ops)


def is_left_alone(text, opset=18, **options):
    return optimized(text, opset, **options).ops == operators(model_of(text, opset))
