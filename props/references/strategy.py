"""Examples from a user's Hypothesis strategy. They decide each case's sizes, integers and options."""

from collections.abc import Callable
from typing import Any

from hypothesis.errors import HypothesisException
from hypothesis.strategies import SearchStrategy

from ulpcheck.errors import BadValue
from ulpcheck.props.cases import dtypes
from ulpcheck.props.references.example import Example
from ulpcheck.props.search.strategies import generated

# About one for each case of a default run.
_COUNT = 120


def examples_of(
    strategy: SearchStrategy[Any], taken_apart: Callable[..., Example], seed: int
) -> list[Example]:
    """The smallest first, so that lowering a case's choice among them shrinks it."""
    try:
        examples = [taken_apart(each) for each in generated(strategy, _COUNT, seed)]
    except HypothesisException as error:
        raise BadValue(f"the example's strategy gave no examples: {error}") from error
    kinds = list(map(_kind, examples))
    if other := next((each for each in kinds if each != kinds[0]), None):
        raise BadValue(
            f"the strategy's examples differ in kind: one has {kinds[0][0]}, and another {other[0]}. They "
            "need the same arguments, dtypes and ranks; check each kind in a call of its own"
        )
    return sorted(examples, key=_complexity)


def _kind(example: Example) -> tuple[str, str]:
    tensors = [f"{name} ({dtypes.name_of(x.dtype)}, {x.ndim} axes)" for name, x in example.tensors.items()]
    options = [f"{name} ({type(each).__name__})" for name, each in example.options.items()]
    return ", ".join([*tensors, *options]), repr([example.call.positional, example.call.named])


def _complexity(example: Example) -> tuple[int, int]:
    integers = [each for each in example.tensors.values() if not each.is_floating_point()]
    return sum(x.numel() for x in example.tensors.values()), sum(int(x.long().abs().sum()) for x in integers)
