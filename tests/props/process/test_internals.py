"""The private names of torch and Triton stay in a few modules, where a new release can be met."""

import re
from pathlib import Path

import pytest

import ulpcheck.oracles
import ulpcheck.props
from ulpcheck.props.kernel import dynamo
from ulpcheck.props.process import internals, older_triton

_OWNER = r"\b(?:torch|triton|F|tl)\b(?:\.\w+)*"
_UNDERSCORED = r"_(?!_\w+__\b)[\w{]"  # but not a dunder
PRIVATE = re.compile(
    "|".join(
        [
            rf"{_OWNER}\.{_UNDERSCORED}",
            rf"from {_OWNER} import (?:\([^)]*|.*)\b{_UNDERSCORED}",
            rf"""(?:attr|patch\.object)\(\s*{_OWNER},\s*f?["']{_UNDERSCORED}""",
            r"_torchdynamo|__compiled_fn|triton\.runtime|from triton import .*\bruntime",
        ]
    )
)


def test_no_other_module_uses_one():
    folders = [Path(each.__file__).resolve().parent for each in (ulpcheck, ulpcheck.props, ulpcheck.oracles)]
    paths = {path.resolve() for folder in folders for path in folder.rglob("*.py")}
    users = {path for path in paths if PRIVATE.search(path.read_text("utf-8"))}
    assert users == {Path(each.__file__).resolve() for each in (internals, older_triton, dynamo)}


@pytest.mark.parametrize(
    "code",
    [
        "torch._C._get_tracing_state()",
        "torch.ops.mkldnn._is_mkldnn_bf16_supported()",
        "torch._fused_adamw_(params)",
        "from torch._dynamo import config",
        "from torch import Tensor, _inductor",
        "from torch.nn import (\n    Module,\n    _reduction,\n)",
        'getattr(torch, f"_{name}_data")',
        '"torch._inductor.config" in sys.modules',
        "function._torchdynamo_orig_callable",
        "import triton.runtime.interpreter",
    ],
)
def test_each_way_to_reach_one_is_seen(code):
    assert PRIVATE.search(code)


@pytest.mark.parametrize("code", ["torch.__version__", "torch.Tensor.resize_", "from torch import no_grad"])
def test_public_names_are_let_through(code):
    assert not PRIVATE.search(code)
