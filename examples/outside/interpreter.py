"""What Triton's interpreter lacks, or does otherwise than a GPU. Import this before a library of kernels."""

import ast
import dataclasses
import functools
import os
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import Autotuner, interpreter
from triton.runtime.interpreter import TensorHandle

IS_ON = os.environ.get("TRITON_INTERPRET") == "1"
LIBDEVICE = {
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "div_rn": np.divide,
    "erf": lambda x: torch.from_numpy(x).erf().numpy(),
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "fmod": np.fmod,
    "log1p": np.log1p,
    "pow": np.power,
    "rint": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tan": np.tan,
    "tanh": np.tanh,
    "trunc": np.trunc,
}
builder, semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic


def elementwise(function):
    """A function of libdevice, computed in float64 and rounded once."""

    def interpreted(*operands):
        operands = [semantic.to_tensor(each) for each in operands]
        like = max(operands, key=lambda each: (len(each.shape), each.dtype.is_floating()))
        result = function(*(each.handle.data.astype(np.float64) for each in operands))
        return tl.tensor(TensorHandle(result.astype(like.handle.data.dtype), like.dtype), like.type)

    return interpreted


def as_mask(compare):
    """The interpreter gives a comparison its operands' dtype, and then cannot combine it with a mask."""
    return lambda left, right: TensorHandle(compare(left, right).data, tl.int1)


def as_launched(argument, convert=interpreter._implicit_cvt):
    """On a GPU a float argument is a float32 tensor. The interpreter leaves it a Python number."""
    if isinstance(argument, float):
        return tl.tensor(builder.get_fp32(argument), tl.float32)
    return convert(argument)


def reduce_by_halves(self, operands, one_by_one=interpreter.ReduceOps.generic_reduce):
    """A tree, as on a GPU. The interpreter calls a kernel's own combining function for each element."""
    if self.axis is None:
        return one_by_one(self, operands)
    while operands[0].handle.data.shape[self.axis] > 1:
        halves = [
            self.to_tensor(np.split(each.handle.data, 2, self.axis)[half], each.dtype)
            for half in (0, 1)
            for each in operands
        ]
        combined = self.combine_fn.fn(*halves)
        operands = combined if isinstance(combined, tuple) else (combined,)
    if self.keep_dims:
        return operands
    return [self.to_tensor(each.handle.data.squeeze(self.axis), each.dtype) for each in operands]


def cumsum_by_doubling(self, operand):
    """A tree, as on a GPU. numpy adds in sequence, and its error grows with the length."""
    sums = np.moveaxis(operand.handle.data, self.axis, 0).copy()
    for step in range(len(sums).bit_length() - 1):
        sums[2**step :] = sums[2**step :] + sums[: -(2**step)]
    return [self.to_tensor(np.moveaxis(sums, 0, self.axis), operand.dtype)]


def logical(word, *operands):
    """`and` and `or` are elementwise on a GPU. In the interpreter, `rows and columns` is just `columns`."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == (word == "or"):
            return value
    return functools.reduce(getattr(semantic, f"logical_{word}"), tensors) if tensors else value


def expression(code, at):
    return ast.increment_lineno(ast.parse(code, mode="eval").body, at.lineno - 1)


def as_logical_call(transformer, node):
    operands = [f"lambda: ({ast.unparse(transformer.visit(each))})" for each in node.values]
    word = "and" if isinstance(node.op, ast.And) else "or"
    return expression(f"_logical({word!r}, {', '.join(operands)})", node)


def negated(value):
    return semantic.not_(value) if isinstance(value, tl.tensor) else not value


def as_negating_call(transformer, node):
    node = transformer.generic_visit(node)
    if isinstance(node.op, ast.Not):
        return expression(f"_negated(({ast.unparse(node.operand)}))", node)
    return node


def with_tensor_counter(transformer, node):
    """On a GPU a loop's counter is a tensor, unless the range is static."""
    node = transformer.generic_visit(node)
    if ast.unparse(node.iter).startswith(("range(", "tl.range(")):
        node.iter = expression(f"map(interpreter_semantic.to_tensor, {ast.unparse(node.iter)})", node)
    return node


def with_distinct_configs(tuner, *arguments, init=Autotuner.__init__, **options):
    """The interpreter has no warps and no stages, so configs that differ only in those are one program."""
    init(tuner, *arguments, **options)
    tuner.configs = list({repr(each.kwargs): each for each in reversed(tuner.configs)}.values())[::-1]


@functools.cache
def patch_language(patch=interpreter._patch_lang):
    """Once. The interpreter does it in each call of a jitted function, which takes most of its time."""
    patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    return interpreter._LangPatchScope()


if IS_ON:
    for name, function in LIBDEVICE.items():
        setattr(libdevice, name, elementwise(function))
        setattr(cuda_libdevice, name, elementwise(function))
    for name in dir(builder):
        if name.startswith(("create_icmp", "create_fcmp")):
            setattr(builder, name, as_mask(getattr(builder, name)))
    interpreter.ASTTransformer.visit_BoolOp = as_logical_call
    interpreter.ASTTransformer.visit_For = with_tensor_counter
    interpreter.ASTTransformer.visit_UnaryOp = as_negating_call
    interpreter._logical, interpreter._negated = logical, negated  # kernels see that module's names
    Autotuner.__init__ = with_distinct_configs
    interpreter._implicit_cvt = as_launched
    interpreter.ReduceOps.generic_reduce = reduce_by_halves
    interpreter.ScanOps.cumsum = cumsum_by_doubling
    interpreter._patch_lang = lambda function: patch_language()
    builder.options = dataclasses.replace(
        builder.options, sanitize_overflow=False
    )  # only debug mode reads it
