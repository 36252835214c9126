"""How an op is declared: its specs, its cases and its offsets."""
