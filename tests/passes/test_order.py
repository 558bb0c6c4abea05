import ast
import inspect
import sys

from onnxfold.passes import RARE_RULES
from onnxfold.passes.order import PASS_ORDER, RULE_ORDER, put_in_order
from onnxfold.pipeline.selection import all_passes
from onnxfold.rewrite.registry import PASSES


def builtin():
    return [p for p in all_passes() if all(r.function.__module__.startswith("onnxfold.") for r in p.rules)]


def test_every_pass_has_its_place():
    assert [definition.name for definition in builtin()] == list(PASS_ORDER)


def test_rules_that_lie_in_several_files_are_listed():
    spread = {
        definition.name: tuple(rule.name for rule in definition.rules)
        for definition in builtin()
        if len({rule.function.__module__ for rule in definition.rules}) > 1
    }
    assert spread == RULE_ORDER


def test_the_order_of_registration_has_no_say():
    PASSES["shorten-formulas"].rules.reverse()
    PASSES["inline-if"] = PASSES.pop("inline-if")
    put_in_order()
    assert tuple(rule.name for rule in PASSES["shorten-formulas"].rules) == RULE_ORDER["shorten-formulas"]
    assert list(PASSES).index("inline-if") < list(PASSES).index("remove-no-ops")


def test_a_file_that_is_loaded_late_lists_the_operators_of_its_rules():
    for file, (operators, _) in RARE_RULES.items():
        module = f"onnxfold.passes.{file}"
        rules = [rule for each in builtin() for rule in each.rules if rule.function.__module__ == module]
        assert {op for rule in rules for op in rule.operators} == operators, file
        hooks = [hook for each in builtin() for hook in (*each.steps, *each.guards, *each.finishers)]
        assert module not in {hook.__module__ for hook in hooks}


def test_no_file_of_rules_imports_from_another():
    functions = [f for each in builtin() for f in (*each.steps, *[rule.function for rule in each.rules])]
    files = {function.__module__ for function in functions}
    for name in files:
        statements = ast.walk(ast.parse(inspect.getsource(sys.modules[name])))
        imports = [item for item in statements if isinstance(item, ast.ImportFrom)]
        sources = {m for i in imports for a in i.names for m in (i.module, f"{i.module}.{a.name}")}
        assert sources & files == set(), name
