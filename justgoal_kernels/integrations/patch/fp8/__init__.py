"""`precision="fp8"`: which layers take it, how their calls reach the FP8 ops, and which weights keep their copies."""
