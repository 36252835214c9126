"""Runs over many goals: `regenerate` and `compare`, their plans, their folders and their reports."""
