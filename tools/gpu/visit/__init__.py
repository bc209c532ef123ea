"""One visit to a GPU machine. See docs/gpu-machine.md."""
