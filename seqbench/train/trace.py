"""What a piece of work asks of its device, operation by operation."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Trace(TorchDispatchMode):
    """Inside the block, note every operation, and those that involve the host. A CUDA graph can hold none of those."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[str] = []
        """With their shapes and constants."""
        self.on_host: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _leaves((args, kwargs))
        result = func(*args, **kwargs or {})
        if func.namespace == "aten":
            self.operations.append(f"{func}({', '.join(map(_described, given))})")
            tensors = [x for x in (*given, *_leaves(result)) if isinstance(x, Tensor)]
            if involves_host(func, tensors):
                self.on_host.append(str(func))
        return result


def _leaves(nested: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(nested, leaves.append)
    return leaves


def _described(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    is_constant = value.is_cpu and value.ndim == 0 and value.is_floating_point()
    return repr(float(value.detach())) if is_constant else str(list(value.shape))


def involves_host(func: Any, tensors: list[Tensor]) -> bool:
    """Whether `func` waits for the device's values, copies to or from it, or draws random numbers on the CPU."""
    on_cpu = [x.is_cpu for x in tensors]
    if all(on_cpu):
        return torch.Tag.nondeterministic_seeded in func.tags
    if func.overloadpacket in (aten._to_copy, aten.copy_):
        return any(on_cpu)
    if func.overloadpacket is aten.index:  # Only a mask makes its shape depend on values.
        return any(on_cpu) or any(x.dtype is torch.bool for x in tensors[1:-1])
    return func.overloadpacket is aten.lift_fresh or not _NEEDS_VALUES.isdisjoint(func.tags)
