"""What a user's code and the system can do to a command."""

import json
from pathlib import Path

import pytest

import seqbench
from seqbench.cli import main
from seqbench.core.settings import gather
from tests.seqbench.conftest import TINY, sets

IDENTITY = "def forward(self, x): return x"


@pytest.mark.parametrize("words", ["check", "eval --task cumsum", "eval --suite tiny-v1"])
@pytest.mark.parametrize(
    ("methods", "setup"),
    [
        ("raise SystemExit", "pass"),
        (IDENTITY, "raise SystemExit(0)"),
        ("def forward(self, x): raise SystemExit", "pass"),
    ],
)
def test_a_mixer_that_exits_is_a_failure_with_its_traceback(cli, tiny_suite, layer_file, words, methods, setup):
    code, _, err = cli(*words.split(), "--model", layer_file(methods, setup))
    assert (code, "mine.py" in err, "SystemExit" in err) == (1, True, True)


def test_what_a_mixer_prints_stays_out_of_the_results(layer_file, tmp_path, capfd):
    methods = "print('loaded')\ndef forward(self, x): return self.mix(x, x)\ndef mix(self, x, values): return values"
    model = layer_file(methods, "print('built'); __import__('os').write(1, b'compiled')")
    seqbench.evaluate(model, "cumsum", gather(None, TINY), out=tmp_path / "run")
    capfd.readouterr()
    with pytest.raises(SystemExit):
        main(["ess", str(tmp_path / "run"), "--model", model, "--json"])
    out, err = capfd.readouterr()
    assert json.loads(out)["ess"] == 0
    assert all(word in err for word in ("loaded", "built", "compiled"))


def test_a_file_that_cannot_be_written_gets_one_line_and_the_run_resumes(cli, tiny_eval):
    resource = pytest.importorskip("resource")
    wanted, limits = tiny_eval(out="calm"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_480, limits[1]))
    try:
        code, _, err = cli("eval", "--model", "gla", "--task", "mqar", "--out", "run", *sets(*TINY))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = err.splitlines()
    assert (code, "checkpoint-2.safetensors: File too large" in line) == (1, True)
    assert tiny_eval()["metrics"] == wanted["metrics"]


def test_a_comma_in_a_path_is_no_hybrid(cli, tiny_eval, layer_file, inline):
    Path("a,b").mkdir()
    layer_file(IDENTITY, path="a,b/m.py")
    assert tiny_eval("a,b/m.py:Mine", "cumsum")["model"]["name"] == "Mine"
    assert tiny_eval("gla, a,b/m.py:Mine", "cumsum", out="hybrid")["model"]["name"] == "gla,Mine"
    Path("a,b/grid.toml").write_text('models = "m.py:Mine,gla"\ntasks = "cumsum"')
    assert "Mine,gla" in cli("sweep", "a,b/grid.toml", "--out", "s", *sets(*TINY)).out


@pytest.mark.parametrize("file", ["mine.py", "helper.py"])
@pytest.mark.parametrize(("encoding", "code"), [("utf-8-sig", 0), ("utf-16", 2), ("utf-16-le", 2), ("cp1252", 2)])
def test_a_mixer_s_encoding_works_or_is_named(cli, layer_file, file, encoding, code):
    model = layer_file(f"import helper\n{IDENTITY}")
    Path("helper.py").touch()
    Path(file).write_bytes(f"{Path(file).read_text()}\nNAME = 'é'".encode(encoding))
    found = cli("check", "--model", model, "--task", "cumsum")
    assert (found.code, f"{file} is not UTF-8 text: save it as UTF-8" in found.err) == (code, code == 2)
