"""The search of `--quantize`. `judge.py` runs in the pipeline, and the rest in a worker of its own."""
