"""Gated activations, and the MLP around one."""
