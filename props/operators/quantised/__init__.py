"""Quantisers, and the matrix product of their codes."""
