"""Find one of onnxruntime's execution providers, built in or from a plugin, and give it its options."""

from __future__ import annotations

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

from onnxfold.errors import OptionError, did_you_mean
from onnxfold.installation import broken_mix
from onnxfold.runtimes import CPU

CUDA = "CUDAExecutionProvider"

# A comparison runs each shape about once, and must not take a provider's shortcuts for a fault.
_FOR_COMPARING = {
    CUDA: {
        "use_tf32": "0",  # It rounds the operands of float32 products to 10 bits.
        "enable_cuda_graph": "0",  # It replays the first run's shapes.
        "cudnn_conv_algo_search": "HEURISTIC",  # A search by timing makes two sessions round differently.
        "arena_extend_strategy": "kSameAsRequested",  # Several sessions share the card.
    }
}


class MissingProviderError(OptionError):
    """This build of onnxruntime has no such provider."""


class Provider:
    """`api` is the onnxruntime module. Raises OptionError for a provider or a library that is missing."""

    def __init__(self, api: Any, name: str | None, options: Mapping[str, str], library: Path | None) -> None:
        self._api, self._options = api, dict(options)
        self._device = None if library is None else _plugin_device(api, name, Path(library).absolute())
        self.name: str = CPU
        if self._device is not None:
            self.name = self._device.ep_name
        elif name:
            self.name = _built_in(api, name)
        if self.name == CPU and options:
            raise OptionError("--provider-option needs a --provider other than cpu, which takes none.")
        if self.name == CUDA:
            with redirect_stdout(io.StringIO()):  # It prints advice, which a failed start gives too.
                api.preload_dlls()  # The system's loader does not find the libraries that pip installs.

    def options(self, as_deployed: bool) -> dict[str, str]:
        return self._options | ({} if as_deployed else _FOR_COMPARING.get(self.name, {}))

    def session(self, model: str | bytes, settings: Any, as_deployed: bool) -> Any:
        options = self.options(as_deployed)
        if self._device is not None:
            settings.add_provider_for_devices([self._device], options)
        listed = [(self.name, options)] if self._device is None else None
        return self._api.InferenceSession(model, settings, listed, enable_fallback=0)


def _is_called(provider: str, name: str) -> bool:
    return provider.lower() in (name.lower(), f"{name}ExecutionProvider".lower())


def _built_in(api: Any, name: str) -> str:
    available: list[str] = api.get_available_providers()
    for provider in available:
        if _is_called(provider, name):
            return provider
    hint = did_you_mean(name.upper(), [known.removesuffix("ExecutionProvider") for known in available])
    hint = f" {mix}" if (mix := broken_mix()) else hint or " A plugin needs --provider-library."
    raise MissingProviderError(
        f"this onnxruntime has no provider {name!r}, only {', '.join(available)}.{hint}"
    )


def _plugin_device(api: Any, name: str | None, library: Path) -> Any:
    devices = _register(api, library)
    if not devices:
        raise OptionError(f"{library}: this provider finds no device that it can use here.")
    for device in devices:
        if name is None or _is_called(device.ep_name, name):
            return device
    offered = ", ".join(dict.fromkeys(device.ep_name for device in devices))
    raise OptionError(f"{library}: it has no provider {name!r}, only {offered}.")


@cache
def _register(api: Any, library: Path) -> list[Any]:
    """Return the devices that a library adds. A process may register it only once."""
    if not library.is_file():
        raise OptionError(f"{library}: no such provider library.")
    known = len(api.get_ep_devices())
    try:
        api.register_execution_provider_library(library.stem, str(library))
    except Exception as error:  # onnxruntime's errors share no base class.
        cause = " ".join(str(error).split())[-300:]
        raise OptionError(f"{library}: not a provider library that loads: {cause}") from None
    return list(api.get_ep_devices()[known:])
