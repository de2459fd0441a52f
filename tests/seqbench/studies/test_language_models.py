import json
from pathlib import Path

import numpy as np
import pytest
import torch

from seqbench import Recurrence
from seqbench.data.folder import Folder
from seqbench.records.shipped import shipped_entries
from seqbench.runner.machines import Machines
from seqbench.studies import corpus, language_models
from seqbench.studies.lab import Lab

_WORDS = np.random.default_rng(0).integers(600, size=(40, 45, 100))
FILES = ["\n\n".join(f"file{k} " + " ".join(f"w{word}" for word in row) for row in own) for k, own in enumerate(_WORDS)]
TINY = {"model.width": 16, "train.steps": 3, "train.batch_size": 2, "train.validation_rows": 2, "train.test_rows": 8}


def test_no_file_is_in_two_splits_and_no_word_is_lost():
    splits = corpus.split_passages(FILES)
    files = {name: {passage.split()[0] for passage in own} for name, own in splits.items()}
    assert {name: len(own) for name, own in files.items()} == {"validation": 2, "test": 2, "train": 36}
    assert len(set.union(*files.values())) == 40
    assert sorted(" ".join(p for own in splits.values() for p in own).split()) == sorted(" ".join(FILES).split())


def test_one_file_is_split_by_stretches():
    splits = corpus.split_passages(["\n\n".join(FILES)])
    assert [len({passage.split()[0] for passage in splits[name]}) for name in ("validation", "test")] == [2, 2]


def test_a_separator_begins_each_passage_and_a_rare_word_keeps_one_id():
    streams = corpus.token_streams({"train": ["a b a", "a"], "test": ["rare a rare", "\n    b"]})
    start, (rare, _, again) = corpus.SEPARATOR, streams["test"][1:4]
    assert streams["train"].tolist() == [start, 0, 1, 0, start, 0]
    assert (rare == again, 255 <= rare < start, len(streams["test"])) == (True, True, 7)


def test_the_standard_library_is_enough_text_and_leaves_out_installed_packages():
    texts = corpus.standard_library()
    assert sum(map(len, texts)) > 10 * corpus.LEAST_BYTES
    assert any("class OrderedDict" in text for text in texts)
    assert not any("import torch" in text for text in texts)


def test_a_folder_s_files_are_read_as_people_save_them(tmp_path):
    for name, raw in {
        "a.txt": b"\xef\xbb\xbfone\r\n",
        "b/c.md": "two".encode("utf-16"),
        ".git/x": b"\xff",
        "out/y": b"y",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(raw)
    assert corpus.read_texts(tmp_path, tmp_path / "out") == ["one\n", "two"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"too little", "needs at least 200,000"), (b"\x89PNG", "is not UTF-8"), (b"x" * 300_000, "give more text")],
    ids=["short", "binary", "wordless"],
)
def test_text_that_cannot_train_a_model_is_refused(cli, content, message):
    Path("t.txt").write_bytes(content)
    code, _, err = cli("study", "language-models", "--out", "s", "--text-file", "t.txt")
    assert (code, message in err) == (2, True), err


def test_every_layer_of_the_board_has_its_scores_and_its_options():
    layers = language_models.board_layers()
    assert len(layers) == 26
    assert (layers["dlr"][0]["model.state"], layers["deltanet-negative"][0]["model.negative"]) == (8, True)
    for name, (settings, scores) in layers.items():
        entry = shipped_entries("ladder-v2")[name].submission
        assert (scores["ladder-v2"], scores["recall"]) == pytest.approx((entry.score, entry.tasks["recall"].mean))
        assert settings["model.equal_parameters"]


def test_ess_falls_to_nothing_where_a_layer_wipes_its_state(tmp_path, inline, monkeypatch):
    corpus.write_corpus(FILES, 128, tmp_path / "text")
    sweep = TINY | {"models": "la", "data": tmp_path / "text", "train.ess_budget": 0}
    (run,) = Lab(tmp_path, Machines("cpu"), "quick").run([({}, sweep)])

    def wiping(tokens, _):
        q, k = torch.randn(2, len(tokens), 1, 128, 4, generator=torch.Generator().manual_seed(0))
        return [(Recurrence(q, k, torch.where(tokens == corpus.SEPARATOR, -torch.inf, 0.0)[:, None, :, None]), 10)]

    monkeypatch.setattr(language_models, "mixer_inputs", lambda _, tokens: [(0, "forward", tokens, None)])
    monkeypatch.setattr(language_models, "read_operators", wiping)
    found = language_models.ess_by_offset(run.folder)
    assert [found[offset] for offset in (-32, -2, 0, 2, 32)] == pytest.approx([40, 20, 0, 20, 40], abs=1)


def test_the_study_runs_on_a_user_s_files(cli, inline, monkeypatch):
    monkeypatch.setattr(language_models, "ORDER", ["attention", "la"])
    few = {name: own for name, own in language_models.board_layers().items() if name in language_models.ORDER}
    monkeypatch.setattr(language_models, "board_layers", lambda: few)
    monkeypatch.setattr(Lab, "seeds", lambda *_, **__: {"seeds": [0]})
    monkeypatch.setattr(language_models, "_MOST_SEPARATORS", 1)
    monkeypatch.setitem(language_models._SIZES, "quick", (128, TINY))
    Path("mine").mkdir()
    for k, text in enumerate(FILES):
        Path(f"mine/{k}.txt").write_text(text)
    code, out, err = cli("study", "language-models", "--out", "s", "--text-file", "mine")
    assert code == 0, err
    assert Folder(next(Path("s").glob("text-*"))).task.params["ngram"] == 2
    claims = json.loads(Path("s/verdict.json").read_text())["claims"]
    assert {claim["outcome"] for claim in claims} == {"undecided"}
    assert claims[0]["command"] == "seqbench study language-models --size full --text-file mine --out s-full"
    assert claims[0]["command"] in out
    assert "for another model or text" in cli("study", "language-models", "--out", "s").err
