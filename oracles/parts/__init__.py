"""Pieces that the families' formulas are built from."""
