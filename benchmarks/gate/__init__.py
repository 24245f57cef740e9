"""Correct and faulty kernels, each checked against a plain PyTorch reference as a user would check it."""
