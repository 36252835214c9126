"""The mutation test of the gate."""
