"""Low-rank adapters. They have no kernels of their own, and build on torch's GEMMs and on the other ops."""
