"""Judging each call of running torch code, on the inputs that it really had."""
