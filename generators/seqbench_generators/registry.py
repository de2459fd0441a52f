"""Every task, one line each. A new version of a task goes on the line after the old one."""

from pkgutil import resolve_name

from seqbench_generators.task import Task

_CLASSES = (
    "mqar:MQAR",
    "selective_copy:SelectiveCopy",
    "compression:Compression",
    "shift:Shift",
    "cumsum:CumSum",
    "cummax:CumMax",
    "reverse:Reverse",
    "sort:Sort",
    "select:Select",
    "select:SelectFixed",
    "mips:MIPS",
    "context_shift:ContextShift",
    "solve:Solve",
    "solve:SolveFixed",
    "listops:ListOps",
    "pathfinder:Pathfinder",
    "recall:Recall",
    "recall:NoisyRecall",
    "fuzzy_recall:FuzzyRecall",
    "fuzzy_recall_v2:FuzzyRecallV2",
    "memorization:Memorization",
    "groups:Parity",
    "groups:Permutations",
    "listops_classify:ListOpsClassify",
    "pathfinder_classify:PathfinderClassify",
    "overwrite:Overwrite",
    "copy:Copy",
    "modular_arithmetic:ModularArithmetic",
    "hops:Hops",
    "pathfinder_grid:PathfinderGrid",
    "variables:Variables",
)

VERSIONS: tuple[type[Task], ...] = tuple(resolve_name(f"seqbench_generators.tasks.{path}") for path in _CLASSES)

TASKS = {task.name: task for task in VERSIONS}
"""The newest version of each, which has every preset."""
