"""Reading a kernel's signature, which states what it supports."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from ulpcheck.errors import BadType
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.operator import Operator, Reference, base_name, plain
from ulpcheck.props.cases.states import OUT, in_words
from ulpcheck.props.kernel.introspection import signature_of
from ulpcheck.props.kernel.modules import Modules
from ulpcheck.props.process.ranks import Ranks

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Unsupported(Exception):
    """Raised by a kernel for a case that it does not claim to handle. The case is skipped, and counted."""


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    name: str  # module:function where it can be imported
    positional: tuple[str, ...]  # the operator's arguments that go by position
    keywords: Mapping[str, str]  # the others that it takes: parameter name to argument name
    always: tuple[str, ...]  # optional arguments that it cannot take None for
    bound: Mapping[str, Any]  # arguments that functools.partial fixed
    reference: Reference | None  # set for torch's own kernels
    takes_out: bool = False  # `vary` names a buffer for the output
    needs_out: bool = False  # and the kernel cannot take None for it
    told: tuple[str, ...] = ()  # keywords of the operator's own states that it names
    shared: tuple[Ranks, int] | None = None  # the ranks that make each call too, and the number of its job

    @property
    def arguments(self) -> list[str]:
        return [*self.positional, *self.keywords.values()]

    def cannot_take(self, case: Case, built_in: Sequence[str] = ()) -> str | None:
        """Why a call on `case` would not compute `case`. The kernel is trusted with what is `built_in`."""
        if case.state.has_out and not self.takes_out:
            return f"the case has {OUT}, which the kernel does not take"
        if not set(case.state_keywords) <= set(self.told):
            return f"the case is a call {in_words(case)}, which the kernel cannot be told"
        defaults = case.operator.defaults
        given = {name: value for name, value in case.options.items() if value != defaults[name]}
        present = set(map(base_name, case.inputs))
        for name in [*present, *given]:
            if name not in self.arguments and name not in built_in:
                value = f"={given[name]!r}" if name in given else ""
                return f"the case has {name}{value}, which the kernel does not take"
        for name, value in self.bound.items():
            option = case.operator.options.get(name)
            if option and option.accepts.spelt(plain(value)) != case.options[name]:
                return f"the case has {name}={case.options[name]!r}, but the kernel binds {value!r}"
        # A list may be empty.
        single = [name for name, each in case.operator.tensors.items() if not each.many]
        needed = [name for name in self.always if name in single and name not in present]
        return f"the kernel needs {needed[0]}, which the case lacks" if needed else None

    def context(self) -> AbstractContextManager[Any]:
        """To hold over both forward and backward."""
        return self.reference.context() if self.reference else nullcontext()

    @functools.cached_property
    def stateful(self) -> Modules | None:
        """Its function, if that or the reference has modules."""
        return self.function if isinstance(self.function, Modules) and self.function.has_modules else None

    def routed(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments as the function takes them: by position, and by keyword."""
        keywords = {parameter: arguments.get(name) for parameter, name in self.keywords.items()}
        keywords |= {name: arguments[name] for name in self.told if name in arguments}
        return [arguments.get(name) for name in self.positional], keywords

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        positional, keywords = self.routed(arguments)
        return self.function(*positional, **keywords)


def bind(
    operator: Operator, kernel: Callable[..., Any] | Reference | None, vary: Sequence[str] = ()
) -> Kernel:
    """Decides how each argument reaches `kernel`. None is torch's own."""
    if not (kernel is None or isinstance(kernel, Reference) or callable(kernel)):
        raise BadType(f"the kernel must be a function, not {type(kernel).__name__}")
    partial = kernel if isinstance(kernel, functools.partial) else None
    known = [each.name for each in operator.arguments]
    bound = {name: value for name, value in partial.keywords.items() if name in known} if partial else {}
    is_plain_partial = partial and not partial.args and len(bound) == len(partial.keywords)
    reference = _reference(operator, partial.func if partial and is_plain_partial else kernel)
    takes_out = OUT in vary and OUT not in known
    if takes_out and reference:
        if kernel is None or kernel is reference:
            raise BadType(f"vary names {OUT!r}, which torch's {operator.name} is not given; pass a function")
        reference = None  # such as torch.sigmoid, which takes one itself
    function: Any = reference.function if reference else operator.adapt(kernel)

    parameters = list(signature_of(function).parameters.values())
    optional = [*operator.optional, OUT] if takes_out else [*operator.optional]
    positional, keywords = _routes(operator, parameters, bound, optional)
    for name in [name for name in vary if name not in [*positional, *keywords.values()]]:
        if not any(each.kind is Parameter.VAR_KEYWORD for each in parameters):
            raise BadType(
                f"vary names {name!r}, but the kernel takes no such keyword; add it to the signature"
            )
        keywords[name] = name
    needy = [each.name for each in parameters if each.default is not None]
    always = tuple(name for name in needy if name in operator.optional)
    state_keywords = {name for each in operator.sampling.own_states.values() for name in each.keywords}
    return Kernel(
        function,
        reference.name if reference else _name(kernel),
        positional,
        keywords,
        always,
        bound,
        reference,
        takes_out,
        takes_out and OUT in needy,
        tuple(each.name for each in parameters if each.name in state_keywords),
    )


def _reference(operator: Operator, kernel: object) -> Reference | None:
    if kernel is None and not operator.references:
        raise BadType(f"torch has no kernel for {operator.name}; pass yours")
    if kernel is None or isinstance(kernel, Reference):
        return kernel or operator.references[0]
    same = (each for each in operator.references if any(kernel is alias for alias in each.aliases))
    return next(same, None)


def _routes(
    operator: Operator, parameters: list[Parameter], bound: Mapping[str, Any], optional: Sequence[str]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Required arguments fill the leading parameters, whatever those are called. The rest go by name."""
    named = [each for each in parameters if each.kind not in _VARIADIC]
    by_keyword = {each.name for each in named if each.kind is Parameter.KEYWORD_ONLY} | set(bound)
    waiting = [name for name in operator.required if name not in by_keyword]
    positional: list[str] = []
    keywords: dict[str, str] = {}
    in_order = True
    for each in named:
        if each.name in optional or (each.name in by_keyword and each.name in operator.required):
            argument = each.name
            in_order = in_order and each.kind is Parameter.POSITIONAL_ONLY
        elif waiting and each.kind in _POSITIONAL:
            argument = waiting.pop(0)
        elif each.default is Parameter.empty:
            is_out_unasked = OUT not in optional and any(one.name == OUT for one in named)
            of_out = f". For a buffer to write to, pass vary=[{OUT!r}]" if is_out_unasked else ""
            raise BadType(
                f"the kernel's parameter {each.name!r} is not an argument of {operator.name}; "
                f"give it a default or rename it. By position: {', '.join(operator.required)}. "
                f"By name: {', '.join(operator.optional) or 'nothing'}{of_out}"
            )
        else:
            in_order = False
            continue
        if in_order:
            positional.append(argument)
        else:
            keywords[each.name] = argument
    if any(each.kind is Parameter.VAR_POSITIONAL for each in parameters):
        return (*positional, *waiting), keywords
    # A required option that the kernel has built in must be fixed; the caller checks that.
    if missing := [name for name in waiting if name in operator.tensors]:
        raise BadType(
            f"the kernel has no parameter for {missing[0]}; it must take {', '.join(operator.required)}"
        )
    return tuple(positional), keywords


def _name(function: Any) -> str:
    if isinstance(function, functools.partial):
        return f"partial({_name(function.func)})"
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):  # an autograd.Function's apply
        return f"{owner.__module__}:{owner.__qualname__}.{function.__name__}"
    if not hasattr(function, "__qualname__"):
        return f"<{type(function).__qualname__}>"
    return f"{getattr(function, '__module__', None)}:{function.__qualname__}"
