"""Cut out a small model on which a guilty rule fires."""

from __future__ import annotations

import re
from pathlib import Path

from onnxfold.io import StagedOutput, load_model
from onnxfold.ir import Model, Node, Value
from onnxfold.passes.edit.cut import cut_graph
from onnxfold.pipeline.checking import temporary_file
from onnxfold.pipeline.replay import Replay
from onnxfold.pipeline.search import Candidate
from onnxfold.rewrite import Plan, rewrite
from onnxfold.rewrite.log import Rewrite
from onnxfold.rewrite.removal import sweep


def save_repro(replay: Replay, candidate: Candidate, position: int, folder: Path, stem: str) -> Path:
    """Save the region around the rewrite as it was just before, widened until the rule fires on it."""
    plan, guilty = candidate.plan, candidate.log.rewrites[position]
    passes = [selected for selected in plan.passes if selected.definition.name == guilty.pass_name]
    size = len(guilty.nodes)
    while True:
        model, _ = replay.rewrite(plan._replace(stop_after=position))
        is_whole = guilty.origin < 0 or size >= model.graph.node_count
        if is_whole:
            break
        _keep_region(model, guilty, size)
        with temporary_file(model) as path:
            if guilty.rule in rewrite(load_model(path), Plan(passes, plan.target)).counts_by_rule():
                break
        size *= 4
    path = folder / re.sub(r"[^\w.-]", "_", f"{stem}.{guilty.rule}.{max(guilty.origin, 0)}.onnx")
    with StagedOutput(model, path) as staged:
        staged.commit()
    return path


def _keep_region(model: Model, guilty: Rewrite, size: int) -> None:
    """Keep the nodes that the rewrite replaced, and about `size` nodes before them."""
    main = model.graph
    touched = [
        node.within(main)
        for node in main.all_nodes()
        if node.origin == guilty.origin or any(value.name in guilty.values for value in node.outputs)
    ]
    region: list[Node] = [node for node in dict.fromkeys(touched) if node is not None]
    outputs = [value for node in region for value in node.outputs if value.uses and _has_type(value)]
    members = set(region)
    frontier: dict[Value, None] = {}
    for node in region:
        for value in node.inputs + node.captures():
            if value.producer is None or value.producer in members:
                continue
            if len(region) < size or not _has_type(value):
                region.append(value.producer)
                members.add(value.producer)
            else:
                frontier[value] = None
    read_inside = {value for node in region for value in node.inputs}
    ends = [value for value in outputs if value not in read_inside or value.name in guilty.values]
    if ends:
        cut_graph(model, [value for value in frontier if value.producer not in members], ends)
        sweep(main)


def _has_type(value: Value) -> bool:
    return bool(value.dtype) and value.shape is not None
