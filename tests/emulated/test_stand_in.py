"""What the other tests here take for granted."""

import threading

import pytest
import torch

from tests.cuda_stand_in.device import capturing, copied_to_host


def test_autocast_and_the_thread_of_backward_are_cudas():
    x, threads = torch.ones(2, 2, device="cuda", requires_grad=True), []
    with torch.autocast("cuda", torch.bfloat16):
        y = x @ x
        assert (type(y), y.dtype, y.softmax(-1).dtype) == (torch.Tensor, torch.bfloat16, torch.float32)
    y.register_hook(lambda _: threads.append(threading.get_ident()))
    y.sum().backward()
    assert x.grad.tolist() == [[4, 4], [4, 4]]
    assert threads != [threading.get_ident()]


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_two_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2, device=other)


def test_a_new_tensor_is_on_the_current_device():
    with torch.cuda.device(1):
        assert torch.ones(2, device="cuda").sin().device == torch.device("cuda:1")
    assert torch.ones(2).cuda().device == torch.device("cuda:0")


def test_only_bytes_that_reach_the_host_are_counted():
    with copied_to_host() as copied:
        x = torch.ones(10).cuda().double()
        assert copied.bytes == 0
        x.cpu(), x[:2].tolist(), x.sum().item()
    assert copied.bytes == 80 + 16 + 8


def test_a_copy_that_does_not_block_lands_at_the_next_synchronisation():
    y = torch.full((2,), 7.0, device="cuda").to("cpu", non_blocking=True)
    assert y.tolist() != [7, 7]
    torch.cuda.synchronize()
    assert y.tolist() == [7, 7]


def test_nothing_may_wait_during_a_capture():
    with capturing(), pytest.raises(RuntimeError, match="capturing"):
        torch.ones(2, device="cuda").cpu()
