"""What a check costs, beside the usual one and beside the last release."""
