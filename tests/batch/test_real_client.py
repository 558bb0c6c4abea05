"""A real model's folder, from the Hugging Face Hub, in a client that people deploy."""

import os

import numpy as np
import pytest

from tests.commands import reported

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["A short one.", "Optimizers must never change what a model computes, whatever the text's length."]


def test_an_optimized_snapshot_loads_in_fastembed_and_gives_the_same_embeddings():
    try:
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
        from huggingface_hub import snapshot_download

        snapshot = snapshot_download(
            REPOSITORY, allow_patterns=["*.json", "*.txt", "onnx/model.onnx"], cache_dir="hub"
        )
    except (ImportError, OSError) as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs fastembed and the Hub: {error}")

    ran, (model,) = reported("optimize", snapshot, "-o", "optimized")
    assert (ran.status, model["status"]) == (0, "verified") and model["nodes_after"] < model["nodes_before"]

    TextEmbedding.add_custom_model(REPOSITORY, PoolingType.MEAN, True, ModelSource(hf=REPOSITORY), dim=384)
    before, after = (
        np.stack([*TextEmbedding(REPOSITORY, "unused", threads=1, specific_model_path=folder).embed(TEXTS)])
        for folder in (snapshot, "optimized")
    )
    assert before.shape == (2, 384)
    np.testing.assert_allclose(after, before, atol=1e-5)
