"""Ways to reach the ops without calling them by name."""
