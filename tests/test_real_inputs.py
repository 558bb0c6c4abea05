"""Feeds from an iterable, and feeds that are recorded from a session."""

import itertools
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import onnxfold
from onnxfold.settings import feeds as streams
from onnxfold.verification.inputs.user_data import declared_inputs, read_feeds
from tests.support import parse

RELU = "(float[N] x) => (float[N] y) { y = Relu(x) }"
CLIPPED = "(float[N] x) => (float[N] y) <float top = {50}, float low = {0}> { y = Clip(x, low, top) }"


def feed(value):
    return {"x": np.full(3, value, np.float32)}


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # run_async needs a pool.
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def read(folder, model):
    inputs = declared_inputs(model.graph.input)
    return list(read_feeds(folder, inputs, list(inputs)).values())


def recorded_values(folder):
    return [sample["x"][0] for sample in read(folder, parse(RELU))]


def test_each_feed_of_a_generator_is_checked_though_it_reuses_its_array():
    def generate(*values):
        reused = feed(0)
        for value in values:
            reused["x"][:] = value
            yield reused

    assert onnxfold.verify(parse(RELU), parse(CLIPPED), data=generate(1, 2, 3))
    with pytest.raises(onnxfold.MismatchError):
        onnxfold.verify(parse(RELU), parse(CLIPPED), data=generate(1, 99, 3))


def test_a_stream_is_not_held_in_memory_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    arrays = []

    def generate():
        for value in range(6):
            assert sum(array() is not None for array in arrays) <= 1
            item = feed(value)
            arrays.append(weakref.ref(item["x"]))
            yield item

    assert onnxfold.optimize(parse(RELU), data=generate()).status == "verified"
    assert len(arrays) == 6 and not list(tmp_path.rglob("feeds"))


def test_a_stream_reaches_edits_and_merges(tmp_path):
    np.savez(tmp_path / "a.npz", **feed(1))
    mixed = iter([tmp_path / "a.npz", feed(2) | {"label": "cat"}])
    assert onnxfold.optimize(parse(RELU), data=mixed, rename={"y": "z"}).status == "verified"
    with pytest.raises(onnxfold.OptionError, match=r"data 2.*does not fit"):
        wrong = iter([feed(1), {"x": np.ones((2, 2))}])
        onnxfold.merge(parse(RELU), parse(RELU), connect={"y": "x"}, data=wrong)


@pytest.mark.parametrize(
    ("limits", "data", "message"),
    [
        ({"MAX_FEEDS": 20}, itertools.repeat(feed(1)), r"more than 20 feeds.*islice"),
        ({"MAX_BYTES": 1000}, itertools.repeat(feed(1)), r"GiB.*islice"),
        ({}, iter([]), "gave no feeds"),
        ({}, iter([(np.ones(3), 7)]), "item 1 is of type tuple"),
        ({}, iter([{"x": threading.Lock()}]), "'x' of feed 1 is not an array"),
        ({}, [np.ones(3)], "needs its input's name"),
        ({}, np.ones(3), "needs its input's name"),
    ],
)
def test_bad_data_is_refused(monkeypatch, limits, data, message):
    for name, value in limits.items():
        monkeypatch.setattr(streams, name, value)
    with pytest.raises(onnxfold.OptionError, match=message):
        onnxfold.optimize(parse(RELU), data=data)


def test_a_wrong_option_leaves_a_generator_unread_and_its_own_error_comes_through():
    data = (feed(1 / value) for value in (1, 0))
    with pytest.raises(onnxfold.OptionError, match="Unknown option"):
        onnxfold.verify(parse(RELU), parse(RELU), data=data, sead=1)
    assert next(data)["x"][0] == 1
    with pytest.raises(ZeroDivisionError):
        onnxfold.optimize(parse(RELU), data=data)


def test_the_recorder_stands_in_for_the_session(tmp_path):
    session = session_of(parse(RELU))
    wrapped = onnxfold.record(session, tmp_path / "new" / "folder")
    assert isinstance(wrapped, onnxruntime.InferenceSession)
    wrapped.tag = "mine"
    assert (session.tag, wrapped.get_inputs()[0].name) == ("mine", "x")

    assert wrapped.run(input_feed=feed(-1), output_names=["y"])[0].tolist() == [0, 0, 0]
    with pytest.raises(Exception, match="Invalid rank"):
        wrapped.run(None, {"x": np.ones((2, 2), np.float32)})
    wrapped.run(None, {"x": [2.0, 2.0]})
    wrapped.run_with_ort_values(["y"], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(feed(3)["x"])})
    done = threading.Event()
    wrapped.run_async(["y"], feed(4), lambda outputs, event, error: event.set(), done)
    assert done.wait(60)
    assert recorded_values(tmp_path / "new" / "folder") == [-1, 2, 3, 4]


def test_threads_share_the_limit_and_earlier_recordings_stay(tmp_path):
    session = session_of(parse(RELU))
    first, second = (onnxfold.record(session, tmp_path, limit=n, every=k) for n, k in ((3, 2), (10, 1)))
    for value in range(9):
        first.run(None, feed(value))
    assert recorded_values(tmp_path) == [0, 2, 4]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda value: second.run(None, feed(value)), range(100, 140)))
    values = sorted(recorded_values(tmp_path))
    assert values[:3] == [0, 2, 4] and len(set(values)) == len(list(tmp_path.iterdir())) == 13


def test_strings_sequences_and_awkward_names_come_back(tmp_path):
    model = parse(
        "(string[2] file, float[1] b) => (string[2] y, float[1] z) { y = Identity(file) z = Neg(b) }"
    )
    model.graph.input[1].name = model.graph.node[1].input[0] = "a/b:0"
    given = {"file": np.array(["caf\u00e9", ""], object), "a/b:0": np.array([np.inf], np.float32)}
    onnxfold.record(session_of(model), tmp_path / "a").run(None, given)
    np.testing.assert_equal(read(tmp_path / "a", model), [given])

    model = parse("(seq(float[N]) s) => (float[M] y) { y = ConcatFromSequence<axis = 0>(s) }")
    given = {"s": [np.array([0.1], np.float32), np.array([2, 3], np.float32)]}
    onnxfold.record(session_of(model), tmp_path / "b").run(None, given)
    np.testing.assert_equal(read(tmp_path / "b", model), [given])


@pytest.mark.filterwarnings("error")
def test_a_failure_to_write_is_logged_once_and_breaks_no_run(tmp_path, caplog):
    (tmp_path / "taken").write_text("mine")
    wrapped = onnxfold.record(session_of(parse(RELU)), tmp_path / "taken")
    assert [wrapped.run(None, feed(value))[0][0] for value in (1, 2)] == [1, 2]
    assert caplog.text.count("recording has stopped") == 1
    assert (tmp_path / "taken").read_text() == "mine"


def test_a_file_that_fails_halfway_is_not_left(tmp_path, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", full)
    onnxfold.record(session_of(parse(RELU)), tmp_path).run(None, feed(1))
    assert "No space left" in caplog.text and not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrong", [{"session": "m.onnx"}, {"folder": None}, {"limit": -1}, {"every": 0.5}])
def test_the_recorder_refuses_wrong_arguments(tmp_path, wrong):
    with pytest.raises(onnxfold.OptionError):
        onnxfold.record(**{"session": session_of(parse(RELU)), "folder": tmp_path} | wrong)
