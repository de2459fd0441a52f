"""What a layer asks of the optimizer for each of its parameters, in the ways that libraries have for it."""

from typing import Any

from torch import nn

from seqbench.core.errors import BadInput

_KNOWN = ("lr", "weight_decay", "betas", "eps")


def optimizer_marks(model: nn.Module) -> dict[nn.Parameter, dict[str, Any]]:
    """Each parameter's own settings of AdamW.

    No vector is decayed, nor a parameter that has `_no_weight_decay` or that its module's `no_weight_decay` holds or,
    as in timm, returns. `_optim` is the S4 family's mark, and wins over those.
    """
    exempt = {p for p in model.parameters() if p.ndim < 2 or getattr(p, "_no_weight_decay", False)}
    for module in model.modules():
        names = getattr(module, "no_weight_decay", ())
        if names := names() if callable(names) else names:
            exempt |= {parameter for name, parameter in module.named_parameters() if name in names}
    marks = {}
    for name, p in model.named_parameters():
        own = {key: value for key, value in getattr(p, "_optim", {}).items() if value is not None}
        if unknown := own.keys() - _KNOWN:
            raise BadInput(f"{name}._optim has {unknown.pop()!r}, and seqbench's AdamW takes only {', '.join(_KNOWN)}")
        marks[p] = ({"weight_decay": 0.0} if p in exempt else {}) | own
    return marks
