"""The forms that `--quantize` can give a layer. `pipeline/quantization/` chooses among them."""
