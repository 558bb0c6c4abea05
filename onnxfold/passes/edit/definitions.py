"""The pass whose rules lie in several files."""

from onnxfold.rewrite import Phase, define_pass

FOLD_EDITS = define_pass(
    "fold-edits",
    Phase.SIMPLIFY,
    "Fold conversions of inputs and outputs into the model. The flags that convert turn it on.",
    default=False,
)
