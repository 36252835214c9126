"""Layers that carry a state along the sequence: the short convolution and the delta rule."""
