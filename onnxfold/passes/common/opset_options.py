"""The options of convert-opset. Fusions read them too, on runs that never load that pass."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(eq=False, repr=False)
class OpsetOptions:
    opset: int = field(default=0, metadata={"help": "The opset to convert to; 0 keeps the model's."})
    force: bool = field(default=False, metadata={"help": "Convert even where the target has no kernel."})
