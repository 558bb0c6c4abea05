"""Tell the source's own Attention and RotaryEmbedding nodes from those that the fusions make."""

from __future__ import annotations

from onnxfold.passes.fuse.attention.definitions import PASS
from onnxfold.passes.fuse.guarding import GUARDED, SourceNodes, is_in_guard, will_be_guarded
from onnxfold.rewrite import Context


@PASS.step
def note_source_attention(context: Context) -> bool:
    """The source's own Attention nodes, and the guards of an earlier run, are to stay as they are."""
    if will_be_guarded(context):
        nodes = context.model.graph.all_nodes()
        context.state(SourceNodes).origins.update(node.origin for node in nodes if node.op in GUARDED)
        for node in filter(is_in_guard, nodes):
            node.frozen = True
    return False
