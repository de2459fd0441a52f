"""The file of `--slurm`: submitit's parameters, checked, and put in the forms that submitit and sbatch can use."""

import math
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.core.settings import read_toml

_SHARED = ["name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node", "nodes", "tasks_per_node"]
_SHARED += ["stderr_to_stdout"]
"""The names that submitit knows on every kind of cluster. The others take a prefix."""
_USUAL_KEYS = ["name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node"]
_USUAL_KEYS += [f"slurm_{key}" for key in ("partition", "account", "qos", "gres", "constraint", "array_parallelism")]
_ONE_PROCESS = ("nodes", "tasks_per_node", "ntasks_per_node", "ntasks")
_RESERVED_FLAGS = ("array", "parsable", "quiet", "test_only", "wait", "wrap")

_PREAMBLE = [
    # Slurm 22.05 and 23.02 do not pass --cpus-per-task from sbatch to srun.
    '[ -z "${SLURM_CPUS_PER_TASK-}" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK',
    # After --export=NONE, srun would also drop what the script itself exports.
    "export SLURM_EXPORT_ENV=ALL",
]


class SlurmSettings(NamedTuple):
    cluster: str
    values: dict[str, Any]
    """The settings that apply to this cluster, without their prefix."""

    @property
    def flags(self) -> dict[str, Any]:
        """Further options of sbatch."""
        return dict(self.values.get("additional_parameters", {}))

    @property
    def memory_key(self) -> str:
        """The key that decides a job's memory."""
        keys = [key for key in ("mem", "mem_per_cpu", "mem_per_gpu") if key in self.values | self.flags]
        return f"slurm_{keys[0]}" if keys else "mem_gb"

    @property
    def other_clusters(self) -> str | None:
        return self.flags.get("clusters") or self.flags.get("cluster") or os.environ.get("SBATCH_CLUSTERS")

    @property
    def parallelism(self) -> int:
        return int(self.values.get("array_parallelism", 256))

    def parameters(self, after: list[str]) -> dict[str, Any]:
        """For submitit's AutoExecutor. The jobs start when the jobs `after` have ended."""
        values: dict[str, Any] = {"name": "seqbench", "timeout_min": 240} | self.values
        if self.cluster == "slurm":
            minutes = values.get("time", values["timeout_min"])
            # Some clusters allow requeueing only to jobs that ask. A short job must not be warned as it starts.
            requeue = {} if "no_requeue" in self.flags else {"requeue": True}
            values = {"tasks_per_node": 1, "signal_delay_s": min(90, 15 * minutes) or 90} | values
            values |= {"setup": _PREAMBLE + values.get("setup", []), "additional_parameters": requeue | self.flags}
        if after:
            own = str(values.get("dependency", ""))
            kept = [own] if own and "?" not in own else []  # Slurm cannot mix "any of" with "all of".
            values["dependency"] = ",".join([*kept, f"afterany:{':'.join(after)}"])
        return {f"{self.cluster}_{name}": value for name, value in values.items()}


def read_settings(file: Path) -> SlurmSettings:
    table = _folded(read_toml(file))
    cluster = choose(str(table.pop("cluster", "slurm")), ["slurm", "local"], "cluster")
    values = {}
    for key in sorted(table, key=lambda key: key.startswith(f"{cluster}_")):  # A key with the prefix wins.
        prefix, name = _split(key, file)
        try:
            value = _READERS[name](table[key])
        except ValueError as rule:
            raise BadInput(f"{file}: {key} = {table[key]!r:.60}: {rule}") from None
        if prefix in ("", cluster) and (cluster == "slurm" or name in (*_SHARED, "setup")):
            values[name] = value
    for name in ("time", "dependency"):  # These are needed here too, and not only by sbatch.
        if name in values.get("additional_parameters", {}):
            values[name] = values["additional_parameters"].pop(name)
    return SlurmSettings(cluster, {name: value for name, value in values.items() if not _is_off(name, value)})


def asks_for_gpus(file: Path) -> bool:
    settings = read_settings(file)
    options = settings.values | settings.flags
    counts = [value for name, value in options.items() if "gpus" in name]
    resources = ",".join(str(value) for name, value in options.items() if name == "gres" or name.startswith("tres_per"))
    counts += [part for part in resources.split(",") if re.match(r"(gres[/:])?(gpu|mps|shard)", part)]
    return any(not re.search(r"(^|[:=])0$", str(count)) for count in counts)


def _folded(table: dict[str, Any]) -> dict[str, Any]:
    folded = {}
    for given, value in table.items():
        key = given.strip().lower().lstrip("-").replace("-", "_")
        if key in folded:
            raise BadInput(f"{key} is given twice in the file of --slurm")
        folded[key] = value
    return folded


def _split(key: str, file: Path) -> tuple[str, str]:
    """The cluster that a key is for, if only one, and its name."""
    prefix, _, name = key.partition("_")
    if prefix not in ("slurm", "local", "debug"):
        prefix, name = "", key
    if name not in _READERS:
        choose(key, _USUAL_KEYS, f"key in {file}:")
    return prefix, name


def _is_off(name: str, value: Any) -> bool:
    """submitit would write --exclusive=False or --gpus-per-node=0, which sbatch may refuse."""
    return (value is False and name != "use_srun") or ("gpus" in name and value == 0)


def _word(value: Any) -> str | int | float:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("must be text in quotes, or a number")
    if not str(value).isprintable():
        raise ValueError("must be one line, with no control characters")
    return value


def _switch(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("must be true or false")
    return bool(value)


def _word_or_switch(value: Any) -> Any:
    return value if isinstance(value, bool) else _word(value)


def _whole(value: Any, least: int = 0) -> int:
    if not str(value).isdecimal() or int(value) < least:
        raise ValueError(f"must be a whole number, at least {least}")
    return int(value)


def _count(value: Any) -> int:
    return _whole(value, 1)


def _gpus(value: Any) -> Any:
    """A count, or a kind and a count such as "a100:1"."""
    return _word(value) if isinstance(value, str) and ":" in value else _whole(value)


def _one(value: Any) -> int:
    if str(value) != "1":
        raise ValueError("must be 1, as each run is one process in a job of its own. To spread one run, use torchrun")
    return 1


def _gigabytes(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError("must be a number of gigabytes, such as 16")
    return value


def _minutes(value: Any) -> int:
    """Any of sbatch's forms. submitit computes with the limit when it requeues, so it must be a number. 0 is none."""
    text = str(math.ceil(value) if isinstance(value, float) and 0 < value < math.inf else value).strip().lower()
    if text in ("infinite", "unlimited", "-1"):
        return 0
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise ValueError('must be minutes, or a time in quotes such as "04:00:00" or "2-00:00:00"')
    parts = [int(part) for part in re.split("[-:]", text)]
    units = [86400, 3600, 60, 1] if "-" in text else [3600, 60, 1] if len(parts) == 3 else [60, 1]
    return math.ceil(sum(part * unit for part, unit in zip(parts, units, strict=False)) / 60)


def _commands(value: Any) -> list[str]:
    commands = [value] if isinstance(value, str) else value
    if not isinstance(commands, list) or not all(isinstance(command, str) for command in commands):
        raise ValueError('must be a command or a list of commands, such as ["module load cuda"]')
    return [command.strip() for command in commands if command.strip()]


def _arguments(value: Any) -> list[str]:
    words = value if isinstance(value, list) else shlex.split(str(_word(value)))
    return [str(_word(word)) for word in words]


def _flags(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError('must be a table of sbatch\'s options, such as { reservation = "mine" }')
    flags = {}
    for name, given in _folded(value).items():
        if not re.fullmatch(r"\w+", name) or name in _RESERVED_FLAGS:
            raise ValueError(f"seqbench cannot submit with the option {name!r}: remove it")
        read = _one if name in _ONE_PROCESS else _minutes if name == "time" else _word_or_switch
        try:
            flag = read(given)
        except ValueError as rule:
            raise ValueError(f"{name} {rule}") from None
        if not _is_off(name, flag):
            flags[name] = flag
    return flags


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["name", "job_name", "partition", "account", "qos", "wckey", "comment", "dependency"], _word),
    **dict.fromkeys(["gres", "constraint", "nodelist", "exclude", "mail_type", "mail_user"], _word),
    **dict.fromkeys(["mem", "mem_per_cpu", "mem_per_gpu"], _word),
    **dict.fromkeys(["cpus_per_task", "cpus_per_gpu", "array_parallelism"], _count),
    **dict.fromkeys(["gpus_per_node", "gpus_per_task", "num_gpus"], _gpus),
    **dict.fromkeys(["nodes", "tasks_per_node", "ntasks_per_node"], _one),
    **dict.fromkeys(["timeout_min", "time"], _minutes),
    **dict.fromkeys(["setup", "teardown"], _commands),
    **dict.fromkeys(["stderr_to_stdout", "use_srun"], _switch),
    "mem_gb": _gigabytes,
    "signal_delay_s": _whole,
    "exclusive": _word_or_switch,
    "srun_args": _arguments,
    "additional_parameters": _flags,
}
