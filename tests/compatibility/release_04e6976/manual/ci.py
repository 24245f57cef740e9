# The Python blocks of docs/ci.md.

import ulpcheck


def test_softmax():
    ulpcheck.verify("softmax", lambda x, dim: x.softmax(dim))
