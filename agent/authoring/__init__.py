"""Who writes a goal's kernels: the model's loop, its tools, its sandbox and its budget."""
