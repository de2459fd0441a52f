"""Synthetic sequence tasks, baselines and effective state-size for new sequence layers.

Names load on first use, so that `import seqbench` is quick and making data never loads torch.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seqbench.api import compare as compare
    from seqbench.api import evaluate as evaluate
    from seqbench.api import inspect as inspect
    from seqbench.api import load_model as load_model
    from seqbench.api import load_results as load_results
    from seqbench.data.loaders import torch_dataset as torch_dataset
    from seqbench.ess.measure import measure_ess as measure_ess
    from seqbench.ess.realization import minimal_recurrence as minimal_recurrence
    from seqbench.ess.state import measure_state as measure_state
    from seqbench.layers.build import get_mixer as get_mixer
    from seqbench.tasks.lookup import get_task as get_task
    from seqbench.tasks.own import OwnTask as OwnTask
    from seqbench_baselines.backends import use_backend as use_backend
    from seqbench_baselines.functional import head_norm as head_norm
    from seqbench_baselines.functional import rotary as rotary
    from seqbench_baselines.mixers.base import Mixer as Mixer
    from seqbench_baselines.mixers.base import ProjectedMixer as ProjectedMixer
    from seqbench_baselines.operators.attention import Attention as Attention
    from seqbench_baselines.operators.convolution import Convolution as Convolution
    from seqbench_baselines.operators.delta import DeltaRule as DeltaRule
    from seqbench_baselines.operators.dense import Dense as Dense
    from seqbench_baselines.operators.low_rank import LowRankRecurrence as LowRankRecurrence
    from seqbench_baselines.operators.recurrence import Recurrence as Recurrence

_MODULES = {
    "Attention": "seqbench_baselines.operators.attention",
    "Convolution": "seqbench_baselines.operators.convolution",
    "DeltaRule": "seqbench_baselines.operators.delta",
    "Dense": "seqbench_baselines.operators.dense",
    "LowRankRecurrence": "seqbench_baselines.operators.low_rank",
    "Mixer": "seqbench_baselines.mixers.base",
    "OwnTask": "seqbench.tasks.own",
    "ProjectedMixer": "seqbench_baselines.mixers.base",
    "Recurrence": "seqbench_baselines.operators.recurrence",
    "compare": "seqbench.api",
    "evaluate": "seqbench.api",
    "get_mixer": "seqbench.layers.build",
    "get_task": "seqbench.tasks.lookup",
    "head_norm": "seqbench_baselines.functional",
    "inspect": "seqbench.api",
    "load_model": "seqbench.api",
    "load_results": "seqbench.api",
    "measure_ess": "seqbench.ess.measure",
    "measure_state": "seqbench.ess.state",
    "minimal_recurrence": "seqbench.ess.realization",
    "rotary": "seqbench_baselines.functional",
    "torch_dataset": "seqbench.data.loaders",
    "use_backend": "seqbench_baselines.backends",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'seqbench' has no attribute {name!r}")
    return resolve_name(f"{_MODULES[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
