"""A suite small enough for tests. As a module with the arguments FOLDER inline|workers, it is the command line."""

import shutil
import sys
from pathlib import Path

TINY_SUITE = """
summary = "Two tasks"
ranked = true
rates = [1e-3, 1e-2, 3e-2]
seeds = [0, 1, 2]
model = { width = 8, layers = 1, conv_skip = false }
train = { steps = 12, batch_size = 4, evaluations = 4, validation_rows = 16, test_rows = 16, ess_samples = 1, state_budget = 0, threads = 1 }
tasks = [
    { name = "cumsum/mini", group = "fixed-kernel", task = { seq_len = 8 } },
    { name = "selective-copy/mini", group = "recall and memory", task = { seq_len = 24, copy_tokens = 4 } },
]
"""  # noqa: E501

TINY_LADDERS = """
summary = "Two ladders"
ranked = true
rates = [1e-3, 3e-3, 1e-2]
margin = 0.001
widen = true
seeds = [0, 1, 2]
model = { width = 8, layers = 1 }
train = { steps = 12, batch_size = 2, evaluations = 1, validation_rows = 2, test_rows = 2, ess_budget = 0.01, state_budget = 0.01, threads = 1 }
ladders = [{ name = "reverse", group = "fixed kernels" }, { name = "selective-copy", group = "copying" }]
"""  # noqa: E501

TINY_V2 = TINY_LADDERS.partition("ladders = ")[0].replace("layers = 1", "layers = 2").replace("1e-3, 3e-3, ", "")
TINY_V2 = TINY_V2.replace("widen = true", "").replace("steps = 12", "steps = 2").replace("[0, 1, 2]", "[0, 1]")
TINY_V2 += """ladders = [
    { name = "select", group = "routing by content" },
    { name = "swaps", group = "state tracking" },
    { name = "swaps", variant = "longer", group = "length generalization" },
]"""


def suite_folder(parent):
    from seqbench.runner import suites

    folder = shutil.copytree(suites._FOLDER, Path(parent, "suite-files"))
    (folder / "tiny-v1.toml").write_text(TINY_SUITE)
    (folder / "rungs-v1.toml").write_text(TINY_LADDERS)
    (folder / "rungs-v2.toml").write_text(TINY_V2)
    return folder


if __name__ == "__main__":
    from seqbench.cli import main
    from seqbench.runner import machines, suites
    from tests.seqbench.conftest import InlinePool

    suites._FOLDER = Path(sys.argv[1])
    if sys.argv[2] == "inline":
        machines.LocalPool = InlinePool
    main(sys.argv[3:])
