import numpy as np

from seqbench.report.tables import Table
from seqbench.studies.rows import Rows


def test_rows_come_back_from_their_file_with_none_for_what_they_lacked(tmp_path):
    rows = Rows([{"token": "null", "score": 0.1 + 0.2}, {"token": ',\n"', "seed": 3, "separator": True}])
    (tmp_path / "data.csv").write_text(Table.from_records(rows).csv() + "\n")
    assert Rows.read(tmp_path / "data.csv") == [dict.fromkeys(rows[0] | rows[1]) | row for row in rows]


def test_an_advantage_is_over_a_rival():
    rows = Rows(
        {"y": y, "close": y + 0.1 * a, "opposite": -y, "loose": y + 2 * a, "noise": b}
        for y, a, b in np.random.default_rng(0).normal(size=(40, 3))
    )
    assert rows.advantage("close", "loose", "y").outcome(tie=0) == "ahead"
    assert rows.advantage("noise", "close", "y").outcome(tie=0) == "behind"
    assert rows.advantage("close", "opposite", "y").value > 1.9
