"""The pass whose rules are spread over this package."""

from __future__ import annotations

from onnxfold.passes.fuse.guarding import GUARDED, SourceNodes, is_in_guard, will_be_guarded
from onnxfold.passes.fuse.sizes import AttentionOptions
from onnxfold.rewrite import Context, Phase, define_pass

PASS = define_pass(
    "fuse-attention",
    Phase.FUSE,
    "Fuse Attention and RotaryEmbedding, from opset 23.",
    options=AttentionOptions,
)


@PASS.step
def note_source_attention(context: Context) -> bool:
    """The source's own Attention nodes, and the guards of an earlier run, are to stay as they are."""
    if will_be_guarded(context):
        nodes = context.model.graph.all_nodes()
        context.state(SourceNodes).origins.update(node.origin for node in nodes if node.op in GUARDED)
        for node in filter(is_in_guard, nodes):
            node.frozen = True
    return False
