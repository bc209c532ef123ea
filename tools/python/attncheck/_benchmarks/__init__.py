"""Commands that judge a benchmark's solution by the benchmark's own reference, with `_own`."""
