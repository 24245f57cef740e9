"""The rule of each primitive."""
