# The Python blocks of docs/operators/softmax.md.

import ulpcheck


def backward(dy, y, dim):
    return y * (dy - (y * dy).sum(dim, keepdim=True))


ulpcheck.verify("softmax_backward", backward, examples=20)
