"""The passes whose rules are spread over this package."""

from __future__ import annotations

from onnxfold.rewrite import Phase, define_pass

ARITHMETIC = define_pass(
    "simplify-arithmetic", Phase.SIMPLIFY, "Remove neutral operands, and shorten signs, clips and reductions."
)
CASTS = define_pass("simplify-casts", Phase.SIMPLIFY, "Remove the Casts that lose nothing on the way.")
LOGIC = define_pass("simplify-logic", Phase.SIMPLIFY, "Shorten Not, And, Or, Where and comparisons.")
PADS = define_pass("fold-pads", Phase.SIMPLIFY, "Fold Pad into the Pad, Conv or pool after it.")
QUANTIZATION = define_pass(
    "simplify-quantization", Phase.SIMPLIFY, "Remove the requantizing and clipping that change no bit."
)
PREPROCESSING = define_pass(
    "fold-preprocessing", Phase.SIMPLIFY, "Fold Scaler and Imputer into a tree ensemble or a linear model."
)
LOOKUPS = define_pass(
    "fold-lookups", Phase.COMPACT, "Turn one-hot products into Gather, and precompute what follows a lookup."
)
FORMULAS = define_pass(
    "shorten-formulas",
    Phase.COMPACT,
    "Spell quotients, means, lengths and masks in their fastest short form.",
)
