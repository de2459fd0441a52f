import json
import subprocess
import sys
from pathlib import Path

import pytest

import seqbench
from seqbench.core.settings import gather
from seqbench.report.tables import Table
from seqbench_baselines.registry import MIXERS
from seqbench_generators.registry import TASKS


def test_every_public_name_resolves():
    assert [getattr(seqbench, name).__name__ for name in seqbench.__all__] == seqbench.__all__


def test_list(cli):
    listed = json.loads(cli("list", "--json").out)
    assert [[item["name"] for item in listed[kind]] for kind in ("tasks", "models")] == [list(TASKS), list(MIXERS)]
    assert json.loads(cli("list", "Suites", "--json").out) == listed["suites"]
    assert "Gated linear attention" in cli("list", "models").out


def test_a_command_loads_only_what_it_needs_and_bad_input_does_not_wait_for_torch(tmp_path):
    bad = ["--task mqarr", "--task mqar --set train.lr=-1", "--task mqar --workers 2", "--data nowhere", "--suite x"]
    commands = [
        ("--help", 0, "torch numba datasets matplotlib"),
        ("list", 0, "torch datasets matplotlib"),
        ("generate mqar --out d --train 9", 0, "torch datasets matplotlib"),
        *((f"eval --model gla {words}", 2, "torch") for words in bad),
        ("eval --model none --task cumsum --set train.steps=1 --set train.test_rows=8", 0, "datasets matplotlib"),
    ]
    script = f"""import sys
from seqbench.cli import main
for words, code, unwanted in {commands}:
    try:
        main(words.split())
    except SystemExit as stop:
        assert (stop.code, sys.modules.keys() & unwanted.split()) == (code, set()), words
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stderr.splitlines()
    assert all(line.startswith(("error: ", "Choose from")) for line in lines)  # Otherwise quiet off a terminal.


@pytest.mark.parametrize("name", TASKS)
def test_show_fits_a_terminal(cli, name):
    for label in (name, f"{name}/paper"):
        lines = cli("show", label).out.splitlines()
        assert lines[0].startswith(name)
        assert 4 < len(lines) < 60
        assert max(map(len, lines)) <= 110


def test_show_puts_each_target_under_its_input(cli):
    *_, inputs, targets = cli("show", "mqar", "--set", "task.seq_len=4", "--set", "task.kv_pairs=1").out.splitlines()
    key, value, query, _ = inputs.split()[1:]
    assert (query, targets.split()) == (key, ["target", value])
    assert len(targets) == inputs.rindex(f" {key} ") + 1 + len(key)


@pytest.mark.parametrize("name", ["mqar", "sort", "pathfinder"])
def test_show_draws_and_does_not_overwrite(cli, name):
    assert cli("show", name, "--out", "row.PNG").code == 0
    assert Path("row.PNG").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in cli("show", name, "--out", "row.PNG").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("list taks", "Did you mean 'tasks'"),
        ("show mqar --out row.txt", "must end in"),
        ("eval --model gla", "exactly one of"),
        ("eval --model glaa --task mqar", "Did you mean 'gla'"),
        ("eval --model gla --task mqar --set train.step=3", "Did you mean 'steps'"),
        ("eval --model gla --task mqar --set model.widht=3", "Did you mean 'width'"),
        ("eval --model gla --task mqar --set lr=3", "train.lr"),
        ("eval --model gla --task mqar --set train.lr", "KEY=VALUE"),
        ("eval --model gla --task mqar --set train.lr=nan", "train.lr=nan"),
        ("eval --model gla --task mqar --set train.lr=-1", "greater than 0"),
        ("eval --model gla --task mqar --set train.accumulation=33", "at most batch_size=32"),
        ("eval --model gla --task mqar --set model.width=63", "use heads="),
        ("eval --model gla --task mqar --set model.bidirectional=true", "see the future"),
        ("eval --model gla --task mqar --set task.seq_len=4194304 --set train.batch_size=9999", "of memory"),
        ("eval --model dlr --task shift --set model.state=10000000000", "of memory"),
        ("eval --model gla --task mqar --set train.eval_lengths=8", "cannot run at length 8"),
        ("eval --model gla --task select-fixed --set train.eval_lengths=99", "other marks"),
        ("eval --model gla --task mqar --device tpu", "unknown device"),
        ("eval --model gla --task mqar --device cuda:99", "use --device cpu"),
        ("eval --model gla --task mqar --config none.toml", "cannot read"),
        ("eval --model gla,la --task mqar --set model.layers=3", "multiple"),
        ("eval --model lara --task mqar", "whole sequence"),
        ("eval --model mine.py --task mqar", "mine.py:ClassName"),
        ("eval --model mine.py:Mine --task mqar", "no file"),
        ("eval --model no.such:Mine --task mqar", "no module"),
        ("eval --model gla --task mqar --seeds 5", "--only and --seeds go with --suite"),
        ("eval --model gla --data nowhere", "nowhere"),
        ("eval --model gla --suite mini-v2", "Did you mean 'mini-v1'"),
        ("eval --model gla --suite mini-v1 --set model.width=8", "frozen"),
        ("ess", "exactly one of"),
        ("ess --hf gpt2", "--text"),
        ("ess .", "holds no result.json"),
        ("report .", "holds no result.json"),
    ],
)
def test_bad_input_is_two_lines_and_leaves_nothing_behind(cli, arguments, message):
    code, out, err = cli(*arguments.split())
    assert (code, out) == (2, "")
    assert message in err
    assert len(err.splitlines()) <= 2
    assert not list(Path().iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_read_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "settings.toml"
    path.write_bytes('"task.seq_len" = 32\r\n[Train]\r\nLR = 1e-3\r\nbatch-size = 4 # é\r\n'.encode(encoding))
    found = gather(path, ["train.lr=.5", "train.compile=True", "train.rows=None", "train.eval_lengths=8,16"])
    assert found == {
        "task.seq_len": 32,
        "train.lr": 0.5,
        "train.batch_size": 4,
        "train.compile": True,
        "train.rows": None,
        "train.eval_lengths": [8, 16],
    }


def test_text_stays_text_in_tables():
    table = Table(["name", "x"], [["=1+1", -0.5], ["<b>|*\x1b[2J\n", None]])
    assert table.csv().startswith("name,x\n'=1+1,-0.5\n")
    assert table.markdown().splitlines()[3] == r"| \<b\>\|\* \[2J  | - |"
    assert "\x1b" not in table.text()
