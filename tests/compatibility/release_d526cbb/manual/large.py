# The Python blocks of docs/large.md.

import pytest
import ulpcheck


@pytest.mark.ulpcheck_large
def test_huge_softmax():
    ulpcheck.large("softmax", lambda input: input.softmax(-1), dtype="float32", shape=(3000, 200))
