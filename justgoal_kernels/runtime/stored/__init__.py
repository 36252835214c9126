"""Files on disk: kernel trees with their sources and evidence, and workloads."""
