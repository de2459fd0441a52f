"""The papers' experiments. Each module has `collect(lab)`, `judge(rows)` and `draw(rows)`, and some `tables(rows)`."""
