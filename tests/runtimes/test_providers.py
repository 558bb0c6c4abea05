"""Providers, with a stand-in for onnxruntime's GPU build that computes on the CPU."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from onnxfold.errors import OptionError
from onnxfold.runtimes import CPU, LoadOptions, NodeTime, ort
from onnxfold.runtimes.ort import OnnxRuntime
from onnxfold.runtimes.ort_provider import CUDA, Provider
from onnxfold.runtimes.ort_trace import read_trace
from onnxfold.settings import parsing
from onnxfold.verification import CheckOptions
from onnxfold.verification.check import Sample
from onnxfold.verification.placement import placement_of
from onnxfold.verification.timing import Stopwatch, TimingOptions
from tests.support import normal, parse
from tests.verification.helpers import saved, verdict

PRODUCT = parse("(float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }", {"w": normal(8, 8)})
RealSession = onnxruntime.InferenceSession


class Card:
    """What the stand-in saw, and how it is to behave."""

    def __init__(self):
        self.options, self.refusals, self.placed = [], 0, CUDA
        self.random = np.random.default_rng(0)


@pytest.fixture
def card(monkeypatch):
    card = Card()

    class Session(RealSession):
        def __init__(self, model, settings, providers, **details):
            super().__init__(model, settings, [CPU], **details)
            self.provider, self.chosen = providers[0]
            if self.provider == CUDA:
                card.options.append(self.chosen)
            if "bogus" in self.chosen:
                raise RuntimeError('Unknown provider option: "bogus".')

        def get_providers(self):
            return [self.provider]

        def run(self, names, feed, options=None):
            try:
                values = super().run(names, feed, options)
            except Exception:
                card.refusals += self.provider == CUDA
                raise
            is_coarse = self.provider == CUDA and self.chosen.get("use_tf32") != "0"
            return [v * np.float32(card.random.normal(1, 1e-2)) for v in values] if is_coarse else values

        def end_profiling(self):
            path = Path(super().end_profiling())
            path.write_text(path.read_text().replace(CPU, card.placed))
            return str(path)

    monkeypatch.setattr(ort.ort, "InferenceSession", Session)
    monkeypatch.setattr(ort.ort, "get_available_providers", lambda: [CUDA, CPU])
    return card


def test_the_check_turns_tf32_off_even_if_the_user_turns_it_on(card):
    found = verdict(PRODUCT, provider="cuda", provider_option={"use_tf32": "1", "device_id": "1"})
    assert (found.status, found.reason) == ("verified", "the outputs agree (on CUDA)")
    assert CUDA in found.covered[0]
    assert {options["device_id"] for options in card.options} == {"1"}


def test_timing_has_just_the_user_s_options(card, tmp_path):
    options = CheckOptions(provider="cuda", provider_option={"device_id": "1"})
    stopwatch = Stopwatch(OnnxRuntime.chosen_by(options), options, lambda _: None)
    result = stopwatch.time([saved(PRODUCT, tmp_path)], {"x": normal(1, 8)}, TimingOptions(runs=1, loads=1))
    assert result["provider"] == CUDA
    assert all(given == {"device_id": "1"} for given in card.options)


def test_a_provider_that_ran_no_node_gets_no_credit(card, tmp_path):
    card.placed = CPU
    found = verdict(PRODUCT, provider="cuda")
    assert found.reason == "the outputs agree (on CPU alone)"
    assert CUDA not in " ".join(found.covered)
    assert f"{CUDA} ran none of the nodes, so the CPU ran them all" in found.not_covered
    stopwatch = Stopwatch(OnnxRuntime("cuda"), CheckOptions(), lambda _: None)
    result = stopwatch.time([saved(PRODUCT, tmp_path)], {"x": normal(1, 8)}, TimingOptions(runs=1, loads=1))
    assert result["provider"] == CPU
    paths, samples = [saved(PRODUCT, tmp_path)] * 2, [Sample({"x": normal(1, 8)}, {})]
    assert stopwatch.race(paths, samples, TimingOptions(seconds=0)).runtime.endswith(f"({CPU})")


def test_a_feed_that_the_cpu_refuses_never_reaches_the_provider(card):
    text = "(float[B,2] x, float[1,3] state) => (float[2,3] y) { y = Gemm<transA=1>(x, state) }"
    found = verdict(parse(text), provider="cuda")
    assert (found.status, card.refusals) == ("verified", 0)
    assert "only one size ran for 'B' (1)" in found.not_covered


def test_a_model_that_only_the_provider_runs_is_checked_there(card, monkeypatch):
    run = ort.ort.InferenceSession.run

    def only_on_cuda(self, *arguments):
        if self.provider == CPU:
            raise RuntimeError("not implemented on the CPU")
        return run(self, *arguments)

    monkeypatch.setattr(ort.ort.InferenceSession, "run", only_on_cuda)
    assert verdict(PRODUCT, provider="cuda").status == "verified"


def test_a_run_that_fails_on_the_device_spoils_the_worker(card):
    text = "(float[N,8] x) => (float[N,8] y) { y = Gather(x, i) }"
    failing = parse(text, {"i": np.array([99])})
    assert verdict(PRODUCT, failing, provider="cuda").spoils_worker
    assert not verdict(PRODUCT, failing).spoils_worker


def test_bad_options_are_not_blamed_on_the_model(card):
    with pytest.raises(OptionError, match=r"did not start.*bogus"):
        OnnxRuntime("cuda", provider_options={"bogus": "1"})
    with pytest.raises(OptionError, match="needs a --provider"):
        OnnxRuntime(provider_options={"device_id": "1"})


def test_options_from_a_config_become_text():
    assert parsing.provider_options({"a": True, "b": 2}) == {"a": "1", "b": "2"}
    assert parsing.provider_options(["path=a=b,c"]) == {"path": "a=b,c"}
    with pytest.raises(ValueError, match="one word or number"):
        parsing.provider_options({"a": [1]})


class PluginHost:
    def __init__(self, *offered):
        self.devices, self.offered = [SimpleNamespace(ep_name=CPU)], offered

    def get_ep_devices(self):
        return list(self.devices)

    def register_execution_provider_library(self, name, path):
        assert len(self.devices) == 1, "a library registers once"
        self.devices += [SimpleNamespace(ep_name=each) for each in self.offered]

    def InferenceSession(self, model, settings, providers, **_):
        return providers


def test_a_plugin_is_chosen_by_its_device(tmp_path):
    (library := tmp_path / "plugin.so").touch()
    host, added = PluginHost("AExecutionProvider", "BExecutionProvider"), []
    assert Provider(host, None, {}, library).name == "AExecutionProvider"
    settings = SimpleNamespace(add_provider_for_devices=lambda *arguments: added.append(arguments))
    assert Provider(host, "b", {"k": "v"}, library).session(b"", settings, as_deployed=False) is None
    assert added == [([host.devices[2]], {"k": "v"})]
    with pytest.raises(OptionError, match="no provider 'cpu', only AExecutionProvider, BExecutionProvider"):
        Provider(host, "cpu", {}, library)
    with pytest.raises(OptionError, match="finds no device"):
        Provider(PluginHost(), None, {}, library)


def test_a_bad_plugin_library_is_an_option_error(tmp_path):
    with pytest.raises(OptionError, match="no such provider library"):
        OnnxRuntime(provider_library=tmp_path / "plugin.so")
    (tmp_path / "plugin.so").write_text("text")
    with pytest.raises(OptionError, match="not a provider library"):
        OnnxRuntime(provider_library=tmp_path / "plugin.so")


def test_the_trace_names_each_node_s_provider(tmp_path):
    session = OnnxRuntime().load(PRODUCT, LoadOptions(), trace=tmp_path / "trace")
    session.run({"x": normal(1, 8)}, None)
    path = session.end_trace()
    path.write_text(path.read_text().replace(CPU, CUDA))
    assert [call.provider for call in read_trace(path)[0]] == [CUDA]


def test_fallbacks_are_named_but_for_arithmetic_on_sizes():
    calls = [
        NodeTime("conv", "Conv", 1, [1, 8, 4, 4], CUDA),
        NodeTime("out", "MemcpyToHost", 1, [1, 8, 4, 4], CUDA),
        NodeTime("pool", "MaxPool", 1, [1, 8, 2, 2]),
        NodeTime("pool2", "MaxPool", 1, [1, 8, 1, 1]),
        NodeTime("dims", "Concat", 1, [4]),
    ]
    placement = placement_of(CUDA, [calls, calls])
    assert (placement.nodes, placement.sizes, placement.copies) == (1, 1, 1)
    assert placement.fallback == f"2 of 4 nodes fell back from {CUDA} to the CPU: MaxPool 'pool' and 1 more"
    assert placement_of(CUDA, [[calls[0], calls[-1]]]).fallback is None
    assert placement_of(CUDA, [calls[1:]]).ran_on == CPU
