"""A second device, "sim", whose tensors carry real values. Importing it changes torch for good."""

import torch
from torch.utils._pytree import tree_flatten, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("sim")
DEVICE = torch.device("sim:0")


class SimTensor(torch.Tensor):
    """Holds a CPU tensor, and like any device refuses to compute with one that lives elsewhere."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        self = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        self.held = held
        return self

    def __repr__(self):
        return f"sim({self.held})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args, keywords=None):
        keywords = dict(keywords or {})
        tensors = [each for each in tree_flatten((args, keywords))[0] if isinstance(each, torch.Tensor)]
        if function is not aten.copy_.default and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"{function} expected all tensors on the same device, but found sim:0 and cpu")
        leaves = torch.device(keywords.get("device") or DEVICE).type == "cpu"
        if "device" in keywords:
            keywords["device"] = torch.device("cpu")
        held_args, held_keywords = tree_map_only(cls, lambda each: each.held, (args, keywords))
        result = function(*held_args, **held_keywords)
        originals = {id(each.held if isinstance(each, cls) else each): each for each in tensors}

        def returned(tensor):
            return tensor if leaves else originals[id(tensor)] if id(tensor) in originals else cls(tensor)

        return tree_map_only(torch.Tensor, returned, result)


def _factory(function):
    return lambda *args, **keywords: SimTensor(function(*args, **keywords | {"device": "cpu"}))


_library = torch.library.Library("aten", "IMPL")
for _function in (aten.empty.memory_format, aten.empty_strided.default):
    _library.impl(_function, _factory(_function), "PrivateUse1")
