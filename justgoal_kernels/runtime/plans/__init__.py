"""A kernel's launches: traced once into a plan, and replayed for each call."""
