from collections import Counter

from scripts.fuzz_wire import check_case, make_case, seed_model
from tests.io import models


def test_the_reader_agrees_with_protobuf_on_changed_files(tmp_path):
    seeds = [seed_model(), models.everything().SerializeToString()]
    outcomes = Counter(check_case(make_case(seeds, number), tmp_path) for number in range(250))
    assert min(outcomes["same"], outcomes["refused"]) > 50
