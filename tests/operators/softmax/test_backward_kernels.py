"""A backward kernel is judged as a forward call, though an argument is named like a gradient."""

import pytest

import ulpcheck


def test_overwriting_grad_output_fails():
    def kernel(grad_output, output):
        result = output * (grad_output - (output * grad_output).sum(-1, keepdim=True))
        grad_output.add_(1)
        return result

    with pytest.raises(ulpcheck.Failure, match="overwrote 1 of 1 elements of grad_output") as raised:
        ulpcheck.verify("softmax_backward", kernel, layouts="contiguous", examples=0)
    assert [(row.direction, row.verdict) for row in raised.value.report.rows] == [("forward", "fail")]
