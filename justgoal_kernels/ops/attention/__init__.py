"""Attention: its public functions and specs, reference, fallback and cases."""
