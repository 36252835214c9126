"""Brings what release 0.1.0 stored up to date."""
