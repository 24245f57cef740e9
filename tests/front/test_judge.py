"""judge, in Python and on dumps."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.front import kernels
from tests.front.conftest import cli, failure, refused

X = torch.tensor([[0.5, -1.25, 3.0], [2.0, 0.0, -0.75]])
Y = kernels.right(X)


@pytest.mark.parametrize("oracle", ["auto", "mpmath"])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_a_result_is_judged(convert, oracle):
    right = ulpcheck.judge("softmax", {"input": convert(X)}, {"output": convert(Y)}, oracle=oracle)
    wrong = ulpcheck.judge("softmax", {"input": convert(X)}, {"output": convert(Y * 1.001)}, oracle=oracle)
    assert (right.verdict, wrong.verdict) == ("pass", "fail")
    assert 0 < right.ratio < 1 < wrong.ratio


def test_a_gradient_is_judged():
    inputs = {"input": X, "grad_output": X.flip(0)}
    gradient = Y * (X.flip(0) - (Y * X.flip(0)).sum(-1, keepdim=True))
    assert ulpcheck.judge("softmax", inputs, {"grad_input": gradient}).verdict == "pass"
    assert ulpcheck.judge("softmax", inputs, {"output": Y, "grad_input": -gradient}).verdict == "fail"


def test_nothing_to_see_is_inconclusive():
    assert ulpcheck.judge("softmax", {"input": X[:0]}, {"output": Y[:0]}).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("inputs", "outputs", "remedy"),
    [
        ({"input": X}, {"output": Y.t()}, r"these inputs give \(2, 3\)"),
        ({"input": X}, {}, "nothing would be judged"),
        ({"input": X}, {"result": Y}, "has only output"),
        ({"input": X}, {"grad_input": Y}, 'add "grad_output"'),
        ({"input": X, "grad_output": X}, {"output": Y, "grad_input": None}, "grad_input is None, as when"),
        ({"input": X, "grad_output": X}, {"grad_input": None}, "grad_input is None"),
        ({"input": X, "grad_output": X}, {"output": None, "grad_input": Y}, "output is None; pass a tensor"),
        ({"input": X}, {"output": Y, "grad_input": None}, "grad_input is None"),
        ({"input": X, "grad_output": X[0]}, {"grad_input": Y}, "grad_output has shape"),
        ({"logits": X}, {"output": Y}, "has only input"),
        ({}, {"output": Y}, "needs input"),
        ({"input": X, "dim": 2}, {"output": Y}, "dim"),
        ({"input": X.long()}, {"output": Y}, "must be float64"),
        ({"input": X.tolist()}, {"output": Y}, "torch tensor or a numpy array"),
        (X, Y, "dicts by name"),
    ],
)
def test_misuse_names_its_remedy(inputs, outputs, remedy):
    with pytest.raises((ValueError, TypeError), match=remedy):
        ulpcheck.judge("softmax", inputs, outputs)


def test_none_is_right_for_a_gradient_that_does_not_exist():
    target = torch.tensor([0, 2])
    inputs = {"input": X, "target": target, "weight": None, "grad_output": torch.tensor(1.0)}
    outputs = {"output": F.cross_entropy(X, target), "grad_target": None, "grad_weight": None}
    assert ulpcheck.judge("cross_entropy", inputs, outputs).verdict == "pass"


DUMPS = {
    "flat.npz": lambda x, y: np.savez("flat.npz", input=x.numpy(), dim=0, output=y.numpy()),
    "flat.pt": lambda x, y: torch.save({"input": x, "dim": 0, "output": y}, "flat.pt"),
    "nested.pt": lambda x, y: torch.save(
        {"inputs": {"input": x, "dim": 0}, "outputs": {"output": y}}, "nested.pt"
    ),
    "swapped.npz": lambda x, y: np.savez(
        "swapped.npz", input=x.numpy().astype(">f4"), dim=0, output=y.numpy()
    ),
    "bfloat16.npz": lambda x, y: np.savez(
        "bfloat16.npz",
        dim=0,
        **{k: v.numpy().astype(ml_dtypes.bfloat16) for k, v in (("input", x), ("output", y))},
    ),
}


@pytest.mark.parametrize("name", DUMPS)
@pytest.mark.parametrize(("dim", "status"), [(0, 0), (1, 1)])
def test_a_dump_is_judged(name, dim, status):
    DUMPS[name](X, kernels.right(X, dim))
    assert cli("judge", "softmax", name).status == status


def test_two_files_of_one_tensor_each_and_an_option():
    torch.save(X, "x.pt")
    np.save("y.npy", F.layer_norm(X, (3,), eps=0.5).numpy())
    assert cli("judge", "layer_norm", "x.pt", "y.npy", "--set", "eps=0.5").status == 0
    assert cli("judge", "layer_norm", "x.pt", "y.npy").status == 1


def test_lists_in_an_npz():
    np.savez(
        "dump.npz", **{"tensors[1]": Y.numpy(), "tensors[0]": X.numpy()}, output=torch.cat([X, Y], -1).numpy()
    )
    assert cli("judge", "concat", "dump.npz").status == 0


def test_a_dump_from_a_gpu_needs_no_gpu():
    x, weight = X / 3, X.flip(1) / 7
    as_tf32 = [each.half().float() for each in (x, weight)]
    inputs = {"input": x[None], "weight": weight[None]}
    torch.save(inputs | {"output": F.conv1d(as_tf32[0][None], as_tf32[1][None])}, "dump.pt")
    assert cli("judge", "conv1d", "dump.pt").status == 1
    assert cli("judge", "conv1d", "dump.pt", "--device", "cuda").status == 0


def test_a_case_files_output_is_judged_again():
    path = failure("softmax", kernels.scaled, backward=False).path
    status, out, _ = cli("judge", path)
    assert (status, "output" in out, "wrong" in out) == (1, True, True)
    assert cli("judge", path, "--contract", "standard,intermediates=bfloat16,divide_ulps=1e6").status == 0


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_nothing_in_a_dump_is_executed(tmp_path):
    torch.save({"input": X, "output": Trap()}, "dump.pt")
    np.savez("dump.npz", input=X.numpy(), output=np.array(Trap(), object))
    assert "never loaded" in refused("judge", "softmax", "dump.pt")
    assert "never loaded" in refused("judge", "softmax", "dump.npz")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"input": X, "output": Y.t()}, "output has shape (3, 2)"),
        ({"input": X}, "holds no output"),
        ({"input": X, "grad_output": X, "output": Y, "grad_input": None}, "grad_input is None"),
        ({"input": torch.zeros(1).expand(2**20, 2**20), "output": Y}, "2**31 elements"),
        ({"input": X.to_sparse(), "output": Y}, "dense"),
        ([X, Y], "holds no output"),
    ],
)
def test_a_bad_dump_is_refused(data, words):
    torch.save(data, "dump.pt")
    assert words in refused("judge", "softmax", "dump.pt")


def test_a_dump_that_is_missing_damaged_or_alone_is_refused(tmp_path):
    (tmp_path / "text.pt").write_text("not a dump")
    np.savez("dump.npz", input=X.numpy())
    assert "No such file" in refused("judge", "softmax", "absent.npz")
    assert "damaged" in refused("judge", "softmax", "text.pt")
    assert "ulpcheck judge OP FILE" in refused("judge", "dump.npz")
    assert "an operator and a dump" in refused("judge", "softmax")


@pytest.mark.parametrize(("bias", "verdict"), [(3e38, "pass"), (1e38, "fail")])
def test_a_norms_folded_shift_may_overflow_only_near_the_largest_number(bias, verdict):
    x, mean, weight = torch.tensor([[-1.5, 1.0]]), torch.tensor([-1.0, 0.0]), torch.tensor([bias / 3, 1.0])
    inputs = {"input": x, "running_mean": mean, "running_var": torch.ones(2), "weight": weight}
    inputs |= {"bias": torch.tensor([bias, 0.0]), "training": False, "eps": 0.0}
    output = torch.tensor([[torch.inf, 1.0]])  # as x * weight + (bias - mean * weight) gives for 3e38
    assert ulpcheck.judge("batch_norm", inputs, {"output": output}).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1 - 1e-6, "fail")])
def test_a_tie_may_overlap_one_with_a_far_smaller_gradient(factor, verdict):
    x = torch.tensor([0.0, 1, 1, 1, 0], dtype=torch.float64).repeat(1, 400, 1).requires_grad_()
    upstream = torch.stack([torch.ones(400), torch.logspace(-14, -7, 400)], -1)[None].double()
    (gradient,) = torch.autograd.grad(F.max_pool1d(x, 3, 2), x, upstream)
    inputs = {"input": x.detach(), "kernel_size": 3, "stride": 2, "grad_output": upstream}
    assert ulpcheck.judge("max_pool1d", inputs, {"grad_input": gradient * factor}).verdict == verdict
