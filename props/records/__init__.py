"""What outlives a run: tokens and case files."""
