"""Development scripts: samples, benchmarks and fuzzers."""
