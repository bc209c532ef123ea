"""Checking a kernel against the user's own PyTorch function. See docs/own-variants.md.

The function is recorded once for each case (`tape`), and the record runs in f64 (`evaluation`):
once exactly, and a dozen times with a contract's roundings (`rounding`, `ensemble`). `gate` takes
the cases (`drawing`, `probes`), has the kernel examined (`examination`, `calls`, `isolation`), and
the C++ judge decides. Only `header` may be imported without PyTorch.
"""
