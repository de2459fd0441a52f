"""Commands on a terminal whose encoding lacks some of their characters."""

import io
import json
from contextlib import redirect_stdout

import pytest

from seqbench.cli import app, main
from seqbench.tasks.lookup import get_task


def printed(encoding, *args):
    """The standard output of a command that must succeed."""
    terminal = io.TextIOWrapper(io.BytesIO(), encoding=encoding, write_through=True)
    with redirect_stdout(terminal), pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    assert stop.value.code == 0
    return terminal.buffer.getvalue().decode(encoding)


def test_the_pathfinder_picture_is_the_same_on_every_terminal(monkeypatch):
    monkeypatch.setattr(type(get_task("pathfinder")), "floor", lambda _: 0.5)  # Estimating it takes a second.
    picture = printed("utf-8", "show", "pathfinder")
    assert printed("cp1252", "show", "pathfinder") == picture
    assert printed("ascii", "show", "pathfinder") == picture


def test_a_character_that_the_terminal_lacks_is_escaped(tmp_path):
    rows = ["--train", 1, "--validation", 0, "--test", 0]
    assert "é\\u03bb: " in printed("cp1252", "generate", "mqar", "--out", tmp_path / "éλ", *rows)
    assert "R\\xb2 on shift" in printed("ascii", "list", "studies")


def test_help_is_escaped_too(monkeypatch):
    monkeypatch.setattr(app.info, "help", "Decay λ.")
    assert "Decay \\u03bb." in printed("cp1252", "--help")


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_json_loses_nothing(encoding, monkeypatch):
    monkeypatch.setattr("seqbench.cli.catalog.STUDIES", {"odd": "R² λ 𝛼"})
    text = printed(encoding, "list", "studies", "--json")
    assert text.isascii()
    assert json.loads(text) == [{"name": "odd", "summary": "R² λ 𝛼"}]
