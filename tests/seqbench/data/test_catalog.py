import json


def test_what_is_superseded_is_marked_and_still_there(cli):
    tasks = json.loads(cli("list", "tasks", "--json").out)
    assert {task["name"]: task["superseded"] for task in tasks if task["superseded"]} == {
        "mips": ["paper"],
        "listops": ["paper"],
        "pathfinder": ["128", "256", "paper", "512"],
        "fuzzy-recall": ["mini", "paper"],
    }
    assert all(set(task["superseded"]) < set(task["presets"]) for task in tasks)
    row = next(line for line in cli("list", "suites").out.splitlines() if line.startswith("paper-v1"))
    assert "paper-v2" in row
