"""The file of `--slurm`: submitit's parameters, checked, and put in the forms that submitit and sbatch can use."""

import math
import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, ValidationError

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.core.settings import read_toml
from seqbench.records.spec import Frozen

_ON_ANY_CLUSTER = ["name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node", "stderr_to_stdout", "setup"]
_USUAL_KEYS = [f"slurm_{key}" for key in ("partition", "account", "qos", "gres", "constraint", "array_parallelism")]
_ONE_PROCESS = "1, as each run is one process in a job of its own. To spread one run, use torchrun"
_PREAMBLE = [
    # Slurm 22.05 and 23.02 do not pass --cpus-per-task from sbatch to srun.
    '[ -z "${SLURM_CPUS_PER_TASK-}" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK',
    # After --export=NONE, srun would also drop what the script itself exports.
    "export SLURM_EXPORT_ENV=ALL",
]


def _folded(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    keys = [key.strip().lower().lstrip("-").replace("-", "_") for key in table]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise BadInput(f"{twice[0]} is given twice in the file of --slurm")
    return dict(zip(keys, table.values(), strict=True))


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


def _usable(flags: dict[str, bool | str]) -> dict[str, bool | str]:
    """Without those that are turned off."""
    kept: dict[str, bool | str] = {}
    for name, value in flags.items():
        if not name.isidentifier() or name in ("array", "parsable", "quiet", "test_only", "wait", "wrap"):
            raise ValueError(f"seqbench cannot submit with the option {name!r}: remove it")
        if name in ("nodes", "tasks_per_node", "ntasks_per_node", "ntasks") and value != "1":
            raise ValueError(f"{name} must be {_ONE_PROCESS}")
        if value is not False and not ("gpus" in name and value == "0"):
            kept[name] = str(_minutes(value)) if name == "time" else value
    return kept


_NOT_A_SWITCH = BeforeValidator(str)  # pydantic would take true for 1.
_ONLY_IF_ON = AfterValidator(lambda value: value or None)  # sbatch may refuse --exclusive=False or --gpus=0.
_LINES = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_WORDS = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)
_Line = Annotated[str, Field(pattern=r"^\P{C}*$", coerce_numbers_to_str=True)]
_Whole = Annotated[int, Field(ge=0), _NOT_A_SWITCH]
_Cards = Annotated[str, Field(pattern=r"^\P{C}+:\P{C}+$")]

# Each description completes the message "must be ...".
Text = Annotated[_Line | None, Field(description="one line of text in quotes, or a number")]
Count = Annotated[_Whole | None, Field(ge=1, description="a whole number, at least 1")]
One = Annotated[_Whole | None, Field(ge=1, le=1, description=_ONE_PROCESS)]
Gpus = Annotated[_Whole | _Cards | None, _ONLY_IF_ON, Field(description='a whole number, or text such as "a100:1"')]
Minutes = Annotated[int, BeforeValidator(_minutes)]
Switch = Annotated[StrictBool | None, Field(description="true or false")]
Commands = Annotated[list[str], _LINES, Field(description='a command or a list of commands, as in ["module load x"]')]
Flags = Annotated[dict[str, StrictBool | _Line], BeforeValidator(_folded), AfterValidator(_usable)]


class Parameters(Frozen):
    """submitit's, without their prefix. None leaves one to submitit or to the cluster."""

    name: Text = "seqbench"
    job_name: Text = None
    partition: Text = None
    account: Text = None
    qos: Text = None
    wckey: Text = None
    comment: Text = None
    dependency: Text = None
    mail_type: Text = None
    mail_user: Text = None

    timeout_min: Minutes = 240
    time: Minutes | None = None
    signal_delay_s: _Whole | None = Field(default=None, description="a whole number of seconds")
    array_parallelism: Annotated[_Whole, Field(ge=1, description="a whole number, at least 1")] = 256

    nodes: One = None
    tasks_per_node: One = 1
    ntasks_per_node: One = None
    cpus_per_task: Count = None
    cpus_per_gpu: Count = None
    gpus_per_node: Gpus = None
    gpus_per_task: Gpus = None
    num_gpus: Gpus = None
    gres: Text = None
    mem_gb: Annotated[float | None, Field(ge=0, strict=True, description="a number of gigabytes, such as 16")] = None
    mem: Text = None
    mem_per_cpu: Text = None
    mem_per_gpu: Text = None
    constraint: Text = None
    nodelist: Text = None
    exclude: Text = None
    exclusive: Annotated[StrictBool | _Line | None, _ONLY_IF_ON, Field(description="true, false or one word")] = None

    setup: Commands = []
    teardown: Commands = []
    stderr_to_stdout: Switch = None
    use_srun: Switch = None
    srun_args: Annotated[list[_Line], _WORDS, Field(description="one line of srun's options, or a list")] = []
    additional_parameters: Flags = Field(default={}, description='a table of one-line options, as in { qos = "low" }')


class SlurmSettings(Parameters):
    file: Path
    cluster: str

    @property
    def given(self) -> dict[str, Any]:
        """What the file asks for, wherever it does so."""
        return self.model_dump(exclude_defaults=True, exclude={"file", "cluster"}) | self.additional_parameters

    @property
    def memory_key(self) -> str:
        """The key that decides a job's memory."""
        return next((f"slurm_{key}" for key in ("mem", "mem_per_cpu", "mem_per_gpu") if key in self.given), "mem_gb")

    @property
    def other_clusters(self) -> str | None:
        return self.given.get("clusters") or self.given.get("cluster") or os.environ.get("SBATCH_CLUSTERS")

    @property
    def asks_for_gpus(self) -> bool:
        resources = ",".join(str(value) for key, value in self.given.items() if key.startswith(("gres", "tres_per")))
        counts = [part for part in resources.split(",") if re.match(r"(gres[/:])?(gpu|mps|shard)", part)]
        counts += [str(value) for key, value in self.given.items() if "gpus" in key]
        return any(not re.search(r"(^|[:=])0$", count) for count in counts)

    def for_submitit(self, after: list[str]) -> dict[str, Any]:
        """The jobs start when the jobs `after` have ended."""
        if self.cluster == "local":
            return {f"local_{key}": value for key, value in self if key in _ON_ANY_CLUSTER}
        flags, minutes = dict(self.additional_parameters), int(self.given.get("time", self.timeout_min))
        if "no_requeue" not in flags:  # Some clusters requeue only the jobs that ask.
            flags["requeue"] = True
        if after:
            own = self.given.get("dependency", "")
            kept = [own] if own and "?" not in own else []  # Slurm cannot mix "any of" with "all of".
            flags["dependency"] = ",".join([*kept, f"afterany:{':'.join(after)}"])
        # A short job must not be warned of its end as it starts.
        values: dict[str, Any] = {"signal_delay_s": min(90, 15 * minutes) or 90}
        values |= {key: value for key, value in self if key in Parameters.model_fields and value not in (None, [])}
        values |= {"time": minutes, "setup": _PREAMBLE + self.setup, "additional_parameters": flags}
        return {f"slurm_{key}": value for key, value in values.items()}


def read_settings(file: Path) -> SlurmSettings:
    """A key may have the prefix of a kind of cluster. It then applies only there, and wins over one without."""
    table, values = _folded(read_toml(file)), {}
    cluster = choose(str(table.pop("cluster", "slurm")), ["slurm", "local"], "cluster")
    for key in sorted(table, key=lambda key: key.startswith(f"{cluster}_")):
        name = re.sub("^(slurm|local|debug)_", "", key)
        if name not in Parameters.model_fields:
            choose(key, _ON_ANY_CLUSTER + _USUAL_KEYS, f"key in {file}:")
        try:
            value = getattr(Parameters.model_validate({name: table[key]}), name)
        except ValidationError as error:
            own_words = error.errors()[0].get("ctx", {}).get("error")
            rule = own_words or f"must be {Parameters.model_fields[name].description}"
            raise BadInput(f"{file}: {key} = {table[key]!r:.60}: {rule}") from None
        if key in (name, f"{cluster}_{name}") and (cluster == "slurm" or name in _ON_ANY_CLUSTER):
            values[name] = value
    return SlurmSettings(file=file, cluster=cluster).model_copy(update=values)
