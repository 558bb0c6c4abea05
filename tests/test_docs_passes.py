from collections import Counter

from onnxfold.pipeline.selection import all_passes
from scripts import write_pass_docs


def test_the_page_is_what_the_registry_gives():
    assert write_pass_docs.PAGE.read_text(encoding="utf-8") == write_pass_docs.page(), write_pass_docs.__doc__


def test_every_rule_has_a_name_of_its_own_and_a_summary():
    rules = [rule for definition in all_passes() for rule in definition.rules]
    assert [name for name, count in Counter(rule.name for rule in rules).items() if count > 1] == []
    assert [rule.name for rule in rules if not rule.summary] == []
