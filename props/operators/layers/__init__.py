"""Convolution, linear and pooling."""
