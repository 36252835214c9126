"""Forecasts of which candidates deserve GPU time. A forecast orders the queue, and never admits a kernel."""
