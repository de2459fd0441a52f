"""For each task, the targets of one row from its inputs alone. Plain NumPy that shares nothing with the generators."""

import itertools
import statistics

import numpy as np

from tests.generators import pathfinder_solver

SOLVERS = {"pathfinder": pathfinder_solver.solve}


def solves(*names):
    def register(function):
        SOLVERS.update(dict.fromkeys(names, function))
        return function

    return register


@solves("mqar")
def mqar(task, x):
    x, opening = x.tolist(), 2 * task.kv_pairs
    memory = dict(zip(x[0:opening:2], x[1:opening:2], strict=True))
    return [-100] * opening + [memory.get(token, -100) for token in x[opening:]]


@solves("selective-copy")
def selective_copy(task, x):
    cue = x.tolist().index(task.vocab_size - 1)
    return [-100] * (cue + 1) + [token for token in x[:cue].tolist() if token != task.vocab_size - 2]


@solves("compression")
def compression(task, x):
    return x


@solves("listops")
def listops(task, x):
    modulus = task.digits
    operations = {10: min, 11: max, 12: lambda args: int(statistics.median(args)), 13: lambda args: sum(args) % modulus}
    tags, stack = [], [[]]
    for token in x.tolist():
        tags.append(-100)
        if token < 10:
            stack[-1].append(token)
        elif token in operations:
            stack.append([token])
            assert len(stack) <= task.max_depth
        elif token == 14:
            operator, *args = stack.pop()
            assert 2 <= len(args) <= task.max_args
            tags[-1] = operations[operator](args)
            stack[-1].append(tags[-1])
    assert len(stack) == len(stack[0]) == 1
    return tags


@solves("listops-classify")
def listops_classify(task, x):
    last = np.flatnonzero(x != 15)[-1]
    return np.where(np.arange(len(x)) == last, listops(task, x)[last] if last else int(x[0]), -100)


@solves("pathfinder-classify")
def pathfinder_classify(task, x):
    return [-100] * (len(x) - 1) + [max(len(path.discs) for path in pathfinder_solver.read(task, x).mains) - 1]


@solves("recall", "noisy-recall")
def recall(task, x):
    memory, targets = {}, []
    for key, value in x.reshape(-1, 2).tolist():
        targets += [memory.get(key, -100), -100]
        if key < task.vocab_size:
            assert key < task.vocab_size // 2 <= value == memory.setdefault(key, value)
    assert targets[-2] != -100
    return targets


@solves("fuzzy-recall")
def fuzzy_recall(task, x):
    pad = task.tokens - 1
    padding = int((x == pad).sum())
    runs = [tuple(run) for _, run in itertools.groupby(x[padding:].tolist(), lambda token: token < pad // 2)]
    memory, targets = {}, [-100] * padding
    for key, value in zip(runs[::2], runs[1::2], strict=True):
        assert max(len(key), len(value)) <= task.longest
        targets += [-100] * (len(key) - 1) + list(memory.get(key, [-100] * len(value))) + [-100]
        memory.setdefault(key, value)
    assert targets[-2] != -100
    return targets


@solves("memorization")
def memorization(task, x):
    """No input shows the mapping, so this learns it from training rows, as a model must."""
    keys, values = (column.ravel().tolist() for column in task.batch("train", 0, 40 * task.vocab_size // len(x) + 9))
    memory = dict(zip(keys[::2], values[1::2], strict=True))
    assert len(set(memory.values())) == len(memory)
    assert not set(memory.values()) & set(keys)
    return [target for key in x[::2].tolist() for target in (-100, memory[key])]


@solves("parity")
def parity(task, x):
    return np.cumsum(x) % 2


@solves("permutations")
def permutations(task, x):
    size = int(task.group[1])
    elements = sorted(itertools.permutations(range(size)))
    elements = [p for p in elements if task.group[0] == "s" or np.linalg.det(np.eye(size)[list(p)]) > 0]
    where, targets = np.arange(size), []
    for token in x:
        where = np.take(elements[token], where)
        targets.append(elements.index(tuple(where)))
    return targets


@solves("overwrite")
def overwrite(task, x):
    writes, asked = x[: -task.keys].reshape(-1, 2).tolist(), x[-task.keys :].tolist()
    assert sorted(asked) == sorted(dict(writes))
    assert max(asked) < (task.names or task.keys) <= min(value for _, value in writes)
    return [-100] * 2 * task.writes + [dict(writes)[key] for key in asked]


@solves("copy")
def copy(task, x):
    start, *rest = x.tolist()
    letters, shown = rest[: rest.index(27)], rest[rest.index(27) + 1 :]
    assert (start, shown) == (26, letters[:-1])
    return [-100] * (len(letters) + 1) + letters


@solves("modular-arithmetic")
def modular_arithmetic(task, x):
    """Python knows that × binds tighter."""
    words = [str(token) if token < task.modulus else "+-*="[token - task.modulus] for token in x.tolist()]
    assert words.index("=") == len(words) - 1
    values = [-100 if i % 2 else eval("".join(words[: i + 1])) % task.modulus for i in range(len(words))]
    return [-100] * (len(x) - 1) + [values[-2]] if task.scored == "answer" else values


@solves("hops")
def hops(task, x):
    edges, queries = x[: 3 * task.nodes].reshape(-1, 3).tolist(), x[3 * task.nodes :].reshape(-1, 2).tolist()
    following, targets = {source: target for source, target, _ in edges}, [-100] * 3 * task.nodes
    for count, node in queries:
        for _ in range(count - task.vocab_size):
            node = following[node]
        targets += [-100, node]
    walk = itertools.accumulate(range(task.nodes - 1), lambda node, _: following[node], initial=edges[0][0])
    assert len(set(walk)) == task.nodes
    return targets


@solves("variables")
def variables(task, x):
    """It also checks that a source is from the level before, and that no two chains meet."""
    values, levels, targets = {}, {}, []
    for place, (name, source, end) in enumerate(x.reshape(-1, 3).tolist()):
        assert (name in values, task.constants <= name < end == task.tokens - 1) == (False, True)
        values[name], levels[name] = values.get(source, source), levels.pop(source, 0) + 1
        assert (levels[name], values[name] < task.constants) == (place // task.chains + 1, True)
        targets += [-100, values[name] if task.scored == "all" or levels[name] == task.depth else -100, -100]
    assert len(set(values.values())) == task.chains
    return targets


@solves("pathfinder-grid")
def pathfinder_grid(task, x):
    """From each mark there is only ever one way on."""
    ink = {divmod(int(at), task.size) for at in np.flatnonzero(x == 1)}
    targets = np.full((task.size, task.size), -100)
    for mark in (0, 1):
        row, column = divmod(x.tolist().index(2 + mark), task.size)
        for step in range(1, task.cells):
            ((row, column),) = ink & {(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)}
            ink.remove((row, column))
            targets[row, column] = mark if task.scored == "all" or step == task.cells - 1 else -100
    assert not ink
    return targets.ravel()


def _delayed(x, delay):
    return np.concatenate([np.zeros(delay), x[: len(x) - delay]])


@solves("shift")
def shift(task, x):
    return np.stack([_delayed(x[:, 0], j * len(x) // task.shifts) for j in range(task.shifts)], 1)


@solves("cumsum")
def cumsum(task, x):
    return np.cumsum(x[:, 0], dtype=np.float64) / np.sqrt(np.arange(len(x)) + 1)


@solves("cummax")
def cummax(task, x):
    return np.maximum.accumulate(x[:, 0])


@solves("reverse")
def reverse(task, x):
    return x[: len(x) // 2, 0][::-1]


@solves("sort")
def sort(task, x):
    values = x[: len(x) // 2, 0].tolist()
    return sorted(values, key=lambda value: abs(value - values[0]))


@solves("select", "select-fixed")
def select(task, x):
    return x[x[:, 1] == 1, 0]


@solves("mips")
def mips(task, x):
    q, k, v = np.split(x[:, :-2].astype(np.float64), 3, axis=1)
    return [v[np.argmax(k[: i + 1] @ q[i])] for i in range(len(x))]


@solves("context-shift")
def context_shift(task, x):
    delay = round(np.arctan2(float(x[1, 0]), float(x[0, 0])) / (2 * np.pi) * len(x)) % len(x)
    return _delayed(x[:, 0], delay)


@solves("solve", "solve-fixed")
def solve(task, x):
    n = max(n for n in range(1, len(x)) if n * n + 2 * n <= len(x))
    system = x[: n * (n + 1), 0].reshape(n, n + 1).astype(np.float64)
    return np.linalg.solve(system[:, :n], system[:, n])


def held_out_part(task, targets):
    """What validation and test rows keep of them."""
    targets, scored = np.array(targets, np.float64), getattr(task, "scored", "all")
    if scored == "later-half":
        places = np.flatnonzero(targets != -100)
        targets[places[: len(places) // 2]] = -100
    if scored == "root":
        targets[np.flatnonzero(targets != -100)[:-1]] = -100
    return targets


def assert_solved(task, inputs, targets):
    """Exactly, except where the task does arithmetic."""
    slack = 2e-6 if task.name in ("cumsum", "solve", "solve-fixed") else 0
    for x, y in zip(inputs, targets, strict=True):
        np.testing.assert_allclose(
            held_out_part(task, SOLVERS[task.name](task, x)).reshape(y.shape), y, rtol=0, atol=slack
        )
