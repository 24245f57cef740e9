"""By how much the states of training lengthen a default `verify`, in CPU time.

python -m benchmarks.states_cost
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from benchmarks.running import verify
from benchmarks.zoo import CORRECT
from ulpcheck.props.search.search import Search
from ulpcheck.props.search.states import States

OPERATORS = ("softmax", "gelu", "layer_norm", "cross_entropy", "scaled_dot_product_attention", "adamw")


def row(operator: str, name: str, kernel: Any) -> str:
    seconds, calls = Counter[str](), Counter[str]()

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def timing(*arguments: Any) -> Any:
            start = time.process_time()
            result = function(*arguments)
            seconds[function.__name__] += time.process_time() - start  # type: ignore[assignment]
            calls[function.__name__] += 1
            return result

        return timing

    with ExitStack() as stack:
        for owner, method in ((States, "schedule"), (Search, "try_states"), (States, "_tried")):
            stack.enter_context(mock.patch.object(owner, method, timed(getattr(owner, method))))
        start = time.process_time()
        verify(operator, kernel)
    added = seconds["schedule"] + seconds["try_states"]
    usual = time.process_time() - start - added
    return f"| {operator} | {name} | {usual:.1f} | {calls['_tried']} | {added / usual:.0%} |"


def main() -> None:
    verify("relu", shape=(1,), examples=1)  # so that no row pays for the imports
    print("| operator | kernel | usual calls, s | calls in other states | added |\n|---|---|--:|--:|--:|")
    for operator in OPERATORS:
        entry = next(each for each in CORRECT.values() if each.operator == operator and not each.settings)
        print(row(operator, "torch", None), row(operator, entry.name, entry.kernel), sep="\n", flush=True)


if __name__ == "__main__":
    main()
