"""Huge cases of AdamW."""

from ulpcheck.oracles.formats import Array
from ulpcheck.props.huge.case import HugePlan, RawTable, Variant

# So large that an element which missed its update, or got two, shows in bfloat16.
_VISIBLE = {"step": 4, "lr": 0.5, "betas": (0.5, 0.75), "eps": 0.125, "weight_decay": 0.25}


def _tables(raw: RawTable) -> dict[str, list[Array]]:
    """A small tensor follows the huge one, at whose end a kernel that joins them starts it."""
    tables = {}
    for name in ("params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"):
        noises = [raw.beside(f"{name}[{at}]", shape).noise() for at, shape in enumerate([raw.shape, (5,)])]
        tables[name] = [each * each for each in noises] if name.endswith("_sqs") else noises
    return tables


# torch's other kernels make copies.
ADAMW = HugePlan(
    lambda elements: [(elements,)], lambda _: [Variant(extras=_VISIBLE)], _tables, reference="fused"
)
