"""Full-size architectures with random weights, exported from PyTorch with a dynamic batch and length.

python -m scripts.gpu_models FOLDER [NAME ...] writes NAME/model.onnx, and two feeds beside it.
It needs torch, torchvision, transformers and onnxscript.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import numpy as np

TEXT = {
    "bert": ("BertConfig", {}),
    "gpt2": ("GPT2Config", {}),
    "llama": (
        "LlamaConfig",
        {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16,
         "num_key_value_heads": 4},
    ),
}  # fmt: skip
IMAGES = {"vit_b": "vit_b_16", "swin_t": "swin_t", "resnet50": "resnet50"}
_SIZES = ((1, 128), (8, 512))  # The batch, and the tokens of a text, in each feed.


def text_model(name: str) -> Any:
    import torch
    import transformers

    kind, settings = TEXT[name]
    config = getattr(transformers, kind)(use_cache=False, **settings)

    class HiddenStates(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_config(config, attn_implementation="eager")

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    return HiddenStates()


def image_model(name: str) -> Any:
    import torchvision

    return torchvision.models.get_model(IMAGES[name])


def feed_for(name: str, batch: int, tokens: int) -> dict[str, Any]:
    random = np.random.default_rng(batch)
    if name in IMAGES:
        return {"image": random.standard_normal((batch, 3, 224, 224), np.float32)}
    ids = random.integers(0, 30_000, (batch, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def export(name: str, folder: Path) -> None:
    import torch

    torch.manual_seed(0)
    model = (text_model if name in TEXT else image_model)(name).eval()
    for weight in model.parameters():  # An optimizer would just drop the initial zeros and ones.
        weight.data += 0.02 * torch.randn_like(weight) * (weight.min() == weight.max())
    example = feed_for(name, 2, 16)
    axes = {key: {0: "batch", 1: "tokens"} if name in TEXT else {0: "batch"} for key in example}
    options: dict[str, Any] = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    if name == "llama":
        options = {"dynamo": True, "dynamic_shapes": axes, "optimize": False}
    folder.mkdir(parents=True, exist_ok=True)
    inputs, path = tuple(map(torch.from_numpy, example.values())), str(folder / "model.onnx")
    torch.onnx.export(model, inputs, path, input_names=list(example), output_names=["output"], **options)
    for index, sizes in enumerate(_SIZES):
        np.savez(folder / f"feed_{index}.npz", **feed_for(name, *sizes))


if __name__ == "__main__":
    for wanted in sys.argv[2:] or [*TEXT, *IMAGES]:
        export(wanted, Path(sys.argv[1], wanted))
