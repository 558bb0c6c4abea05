"""Many models: discovery, the cache, and local and Dask executors. Only workers load numpy and onnx."""
