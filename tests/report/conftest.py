import pytest

import onnxfold
from onnxfold.report.schema import Remark, RolledBack, new_report
from tests.support import parse

HOSTILE = [
    "<script>",
    '"></svg><script>document.title="hacked"</script><img src=x onerror="document.title=\'hacked\'">',
    "a|b\n# [x](y) `c` *d* [bold red] \x1b[2J\x00\u202e",
]


@pytest.fixture
def hostile_report():
    """A real report of a model with hostile names, which also stand in every other field of text."""
    model = parse("(float[4] x) => (float[4] y) { a = Identity(x) y = acme.Magic(a) }", domains=["acme"])
    first, second = model.graph.node
    first.name = first.output[0] = second.input[0] = HOSTILE[0]
    first.input[0] = model.graph.input[0].name = HOSTILE[1]
    second.op_type = HOSTILE[2]
    (report,) = onnxfold.optimize(model, verify=False).report["models"]
    remarks = [Remark(source=name, node=name, operator=name, reason=name) for name in HOSTILE]
    rollback = RolledBack(pass_name="p", rule="r", nodes=HOSTILE, everywhere=False, reason="why", repro=None)
    outputs = [{"name": name, "error": None, "tolerance": 1e-4} for name in HOSTILE]
    check = {"reason": "", "largest_error": None, "outputs": outputs, "first_difference": HOSTILE[1]}
    return report | {
        **dict.fromkeys(("source", "output", "message"), f"{HOSTILE[1]}\udcff"),
        **dict.fromkeys(("notes", "warnings"), HOSTILE),
        **dict.fromkeys(("left_alone", "violations"), remarks),
        "rolled_back": [rollback],
        "check": check | {"covered": HOSTILE, "not_covered": HOSTILE},
    }


@pytest.fixture
def batch_reports():
    def report(source, status, exit_status, nodes):
        return new_report(source, f"{source}: because", exit_status) | {
            "status": status, "nodes_before": nodes, "nodes_after": nodes,
        }  # fmt: skip

    return [
        report("a.onnx", "verified", 0, 1000),
        report("b.onnx", "error", 3, None),
        report("c.onnx", "unverified", 0, 9),
        report("d.onnx", "gate-failed", 4, 80),
    ]
