"""`ulpcheck compare`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from ulpcheck.cli import options
from ulpcheck.errors import BadValue
from ulpcheck.runs.importing import example_named, imported, operator_named

if TYPE_CHECKING:
    from ulpcheck.props.cases.operator import Operator
    from ulpcheck.props.references import Unbound

_KERNEL = "MODULE:FUNCTION, or torch, or the name of one of torch's kernels in the audit."


@options.with_search
def compare(
    operator: Annotated[str, typer.Argument(metavar="OP")],
    first: Annotated[str, typer.Argument(help=_KERNEL)] = "torch",
    second: Annotated[str, typer.Argument(help="Likewise.")] = "torch",
    device: Annotated[str, typer.Option(help="One torch device, or one for each: cpu,cuda.")] = "cpu",
    *,
    search: options.SearchOptions,
    seed: options.SeedOption = None,
    timeout: options.TimeoutOption = 60,
) -> None:
    """Run two kernels or devices on the same cases, and say which is wrong, or that they merely differ."""
    from ulpcheck.props.kernel import devices
    from ulpcheck.tools import compare

    places = [each.strip() for each in device.split(",")]
    if first == second and len(set(places)) == 1:
        raise BadValue("both sides are the same; name two kernels, or two devices as in --device cpu,cuda")
    functions = {name: imported(name) for name in (first, second) if ":" in name}
    found, chosen_seed = operator_named(operator), options.seed_from(seed)
    keywords = search.keywords()
    keywords |= {"example": example_named(search.example), "examples": search.examples}
    keywords |= {"dtype": options.dtypes(search.dtype) or None, "timeout": timeout, "seed": chosen_seed}
    keywords |= {"isolate": search.isolate or any(map(devices.is_fragile, places))}
    keywords |= {"device": places if len(places) > 1 else device}
    kernels = [functions[name] if name in functions else _torchs(found, name) for name in (first, second)]
    options.say(f"ulpcheck: seed {chosen_seed}")
    comparison = compare.compare(found, *kernels, **keywords)
    options.say(comparison)
    raise typer.Exit(options.EXIT_STATUS[comparison.verdict])


def _torchs(operator: "Operator | Unbound", name: str) -> Any:
    """For a reference, that is the reference itself."""
    own = getattr(operator, "references", ())
    references: dict[str, Any] = {"torch": None} | {each.name: each for each in own}
    if name not in references:
        raise BadValue(f"unknown kernel {name!r}; use module:function, or {', '.join(references)}")
    return references[name]
