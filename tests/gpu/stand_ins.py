"""torch's meta device in the place of a card: with shapes alone at any size, or with values kept on the CPU."""

import sys
import weakref
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from seqbench.train.capture import involves_host, tensors_in

META = torch.device("meta")
aten = torch.ops.aten


def require_one_device(func, tensors):
    """As a card does. The meta device lets some mixtures pass."""
    may_mix = func.overloadpacket in (aten.copy_, aten.index, aten.index_put_, aten.index_put)
    assert may_mix or len({x.is_meta for x in tensors if x.ndim or x.is_meta}) < 2, f"{func} got two devices"


def layout(value):
    if isinstance(value, list | tuple):
        return tuple(map(layout, value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else (type(value), value)


@contextmanager
def fused_optimizer():
    """Have torch treat the meta device as one with fused kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda _: None)
        patch.setattr("torch.nn.utils.clip_grad._has_foreach_support", lambda *_: True)
        yield patch


class Shapes(TorchDispatchMode):
    """Counts launches, and the most bytes that tensors made inside the block hold at once."""

    known = {}
    """The layout of each operation's results. torch works many out in Python, which is slow."""

    def __init__(self):
        super().__init__()
        self.launches = self.peak = self.held = self.largest = 0
        self.on_host = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (func.is_view and func is not aten.lift_fresh.default) or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        given = tensors_in([args, *kwargs.values()])
        require_one_device(func, given)
        result = self.result_of(func, args, kwargs, given)
        if func.namespace != "aten":
            return result
        made = tensors_in([result])
        self.on_host += [str(func)] if involves_host(func, given + made) else []
        self.launches += "empty" not in func.__name__
        for storage in [] if func._schema.is_mutable else [x.untyped_storage() for x in made if x.is_meta]:
            self.held += storage.nbytes()
            self.largest = max(self.largest, storage.nbytes())
            weakref.finalize(storage, self.free, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def free(self, size):
        self.held -= size

    def result_of(self, func, args, kwargs, given):
        if func.overloadpacket is aten._fused_adamw_:  # It has no meta form for a rate that is a tensor.
            return None
        if func._schema.is_mutable or not given or not all(x.is_meta for x in given):
            return func(*args, **kwargs)
        if (key := (func, layout(args), layout(list(kwargs.items())))) not in self.known:
            self.known[key] = func(*args, **kwargs)
        return tree_map_only(Tensor, lambda x: x.new_empty_strided(x.shape, x.stride()), self.known[key])


@contextmanager
def shapes_only():
    """Attention gets the memory-efficient kernel, as on a card. On the meta device it would build its scores."""

    def attention(q, k, v, mask=None, is_causal=False):
        bias = None if mask is None else mask.to(q.dtype).expand(*q.shape[:2], -1, -1)
        return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, is_causal=is_causal)[0]

    with fused_optimizer() as patch, Shapes() as shapes:
        patch.setattr(F, "scaled_dot_product_attention", attention)
        yield shapes


class Values(TorchDispatchMode):
    """Gives each meta tensor a twin on the CPU, and does every operation on the twins."""

    def __init__(self, float64=True):
        super().__init__()
        self.float64, self.twins, self.recording = float64, weakref.WeakKeyDictionary(), None

    def twin(self, value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor) or not value.is_meta:
            return value
        storage = self.twins[value.untyped_storage()]
        twin = torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())
        torch._C._set_conj(twin, value.is_conj())
        torch._C._set_neg(twin, value.is_neg())
        return twin

    def on_device(self, value):
        if not self.float64 and value.dtype in (torch.float64, torch.complex128):
            raise TypeError("Cannot convert a MPS Tensor to float64")
        value = value.clone() if value.storage_offset() or value.is_conj() else value
        made = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
        self.twins[made.untyped_storage()] = value.untyped_storage()
        return made

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given, target = tensors_in([args, *kwargs.values()]), kwargs.get("device")
        if target != META and not any(x.is_meta for x in given):
            return func(*args, **kwargs)
        require_one_device(func, given)
        if func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        twin_args, twin_kwargs = tree_map(self.twin, (args, kwargs))
        if self.recording is not None and func._schema.is_mutable:
            self.recording.keep(twin_args, *twin_kwargs.values())
        result = func(*twin_args, **twin_kwargs)
        if self.recording is not None:
            self.recording.operations.append((func, twin_args, twin_kwargs, result))
        if func._schema.is_mutable:
            return None if result is None else kwargs.get("out", args[0])
        return result if target not in (None, META) else tree_map_only(Tensor, self.on_device, result)


class Recording:
    """A CUDA graph's behaviour: capturing changes nothing, and a replay repeats the operations on the same memory,
    with the constants and the branches that they had.
    """

    def __init__(self):
        self.operations, self.before = [], []

    def keep(self, *trees):
        self.before += [(x.untyped_storage(), x.untyped_storage().clone()) for x in tensors_in(trees)]

    def undo(self):
        for storage, saved in reversed(self.before):
            storage.copy_(saved)

    def replay(self):
        with torch.no_grad():
            for func, args, kwargs, result in self.operations:
                again = func(*args, **kwargs)
                for kept, new in zip(tensors_in([result]), tensors_in([again]), strict=True):
                    kept.copy_(new)


@contextmanager
def pretend_card(float64=True):
    """Inside the block, whole runs work on META."""
    with fused_optimizer() as patch, Values(float64) as values:
        if not float64:
            patch.setattr("seqbench_baselines.operators.base._WITHOUT_FLOAT64", ("meta",))
        patch.setattr("seqbench.core.devices.release_memory", lambda _: None)
        yield values
