"""Where a rewrite may round differently from the source.

A change in the last bit is harmless until it meets a reader that magnifies it: a step such as Floor, a tie
as in ArgMax, or the edge of a domain such as Sqrt's. `hazards` names those readers. `sensitivity` carries
their demand back to every value that leads to them, and the driver asks it about each patch of a rule that
does not declare itself exact.

A tie or a threshold is only met by a value that can be *exact*: a whole number, a pixel over 255, a sum or
mean of such, a saturated activation. Behind learned weights a value meets one by chance alone, and then two
runtimes already disagree. `exactness` proves that, and there the demand ends, so Conv and BatchNormalization
fold before a classifier's ArgMax. Few-valued weights and pools prove nothing, and a layer without a bias
still gives an exact zero.

Floor, Round, QuantizeLinear and the like have steps everywhere, so some element of a large tensor always lies
on one. Their demand is not excused by chance, as far back as the last learned layer. An operator that is not
known counts as one of them.

Terms that may be infinite have more than a last bit to lose: `overflow` keeps their sums apart.
"""
