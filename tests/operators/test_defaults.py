"""An argument's default is declared once, in its oracle's signature."""

from ulpcheck.props.cases.operator import INTEGER, Option, Tensor, declared


def test_the_signature_decides_what_is_required_and_every_default():
    def formula(input, size, bias=None, *, stride=[2, 1], limit=None):  # noqa: B006
        raise NotImplementedError

    options = [Option(name, INTEGER) for name in ("stride", "size", "limit")]
    input, bias, *found = declared(formula, Tensor("input"), Tensor("bias"), *options)
    assert (input.required, bias.required) == (True, False)
    assert [(each.name, each.required, each.default) for each in found] == [
        ("stride", False, (2, 1)),
        ("size", True, None),
        ("limit", False, None),
    ]
