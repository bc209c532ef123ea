"""Other people's kernels, as the gate calls them. Each module imports only its own library."""
