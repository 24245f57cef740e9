"""What a run found, and its renderings."""
