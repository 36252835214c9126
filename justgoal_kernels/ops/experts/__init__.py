"""Grouped GEMMs, and mixtures of experts."""
