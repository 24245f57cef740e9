# The Python blocks of README.md.

import ulpcheck


def my_softmax(x, dim=-1):
    return x.softmax(dim)


def test_softmax():
    ulpcheck.verify("softmax", my_softmax)
