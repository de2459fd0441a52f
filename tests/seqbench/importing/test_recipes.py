"""The manual's recipes for real benchmarks, on small files that are laid out as the real ones."""

import csv
import io
import json
import runpy
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.io import wavfile
from tokenizers import Tokenizer, models, pre_tokenizers

from seqbench.data.folder import Folder
from tests.seqbench.conftest import TINY, sets
from tests.test_docs import ROOT, blocks


def place(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def png(shade, mode="L"):
    Image.new(mode, (4, 4), (shade,) * len(mode)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def lay_out_long_range_arena():
    for split in ("train", "val", "test"):
        rows = "".join(f"( ( ( [MAX {i} ) {'2 ' * (i % 2)}3 ) ] )\t{max(i, 3)}\r\n" for i in range(10))
        place(f"lra_release/listops-1000/basic_{split}.tsv").write_bytes(f"Source\tTarget\r\n{rows}".encode())
    for split in ("train", "test", "unsupervised"):
        reviews = {"text": [f"{split} {i}<br />" * 100 * i for i in range(1, 11)], "label": [0, 1] * 5}
        pq.write_table(pa.table(reviews), place(f"imdb/plain_text/{split}-00000-of-00001.parquet"))
    for split in ("train", "test"):
        pictures = {
            "img": [{"bytes": png(51 * (i % 6), "RGB"), "path": None} for i in range(10)],
            "label": [*range(10)],
        }
        pq.write_table(pa.table(pictures), place(f"cifar10/plain_text/{split}-00000-of-00001.parquet"))
    home = "lra_release/pathfinder32/curv_contour_length_14"
    place(f"{home}/metadata/0.npy").write_text(
        "".join(f"imgs/0 sample_{i}.png {i} {i % 2} 1.8 14\n" for i in range(11))
    )
    for i in range(11):
        place(f"{home}/imgs/0/sample_{i}.png").write_bytes(png(i) if i else b"")
    for split in ("train", "eval", "test"):
        with place(f"lra_release/tsv_data/new_aan_pairs.{split}.tsv").open("w", newline="") as file:
            csv.writer(file, delimiter="\t").writerows([f"{i}.0", "A", "B", b"it's\n", b"xy" * 2500] for i in range(2))


def lay_out_speech_and_books():
    for word in ("yes", "no", "_background_noise_"):
        for i in range(3):
            wavfile.write(place(f"speech_commands/{word}/{i}.wav"), 16_000, np.full(16_000 - i, 2**14, np.int16))
    place("speech_commands/validation_list.txt").write_text("yes/0.wav\nno/0.wav\n")
    place("speech_commands/testing_list.txt").write_text("yes/1.wav\n")
    for split in ("train", "validation", "test"):
        place(f"pg19/{split}/10.txt").write_text("a b\n" * 2500)
    place("pg19/metadata.csv").write_text("10,A book,1900\n")
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(place("google-t5/t5-small/tokenizer.json")))  # A folder comes before the Hub.


def test_every_recipe(cli, monkeypatch):
    lay_out_long_range_arena()
    lay_out_speech_and_books()
    Path("dlr.toml").write_text(blocks("data#real-benchmarks", "toml")[0])
    for program, *words in map(shlex.split, "".join(blocks("data#real-benchmarks", "sh")).splitlines()):
        if program == "python":
            monkeypatch.setattr("sys.argv", words)
            runpy.run_path(str(ROOT / "examples" / words[0]), run_name="__main__")
        else:
            code, _, err = cli(*words, *(sets(*TINY, "model.state=2", "model.layers=1") if words[0] == "eval" else []))
            assert code == 0, err

    folders = {path.name: Folder(path) for path in Path("data").iterdir()}
    assert {name: (f.task.goal, f.task.length, f.task.tokens, *f.rows) for name, f in folders.items()} == {
        "listops": ("row-label", 5, 13, 10, 10, 10),
        "text": ("row-label", 4096, 257, 9, 1, 10),
        "image": ("row-label", 16, None, 9, 1, 10),
        "pathfinder": ("row-label", 16, None, 8, 1, 1),
        "retrieval": ("row-label", 4006, 257, 2, 2, 2),
        "speech": ("row-label", 16_000, None, 3, 2, 1),
        "pg19": ("next", 4096, 3, 2, 2, 2),
    }
    words = json.loads(Path("data/listops/vocabulary.json").read_text())["words"]
    assert [words[token] for token in folders["listops"].take("test", [7])[0][0]] == ["[MAX", "7", "2", "3", "]"]
    assert folders["speech"].take("test", [0])[0][0, -2:].tolist() == [[0.5, 1], [0, 0]]
    assert np.allclose(folders["image"].take("test", [2])[0], 0.4)
