"""The step recurrence S ← diag(α) S + k zᵀ + b wᵀ with w = Sᵀa, and y = Sᵀq. S is keys × channels.

    Recurrence          z = u, or β u, and neither a nor b
    DeltaRule           z = β (u - w), no b, and α ⊙ k in the place of a
    LowRankRecurrence   z = u

Nothing is divided by a decay and no sums of decays are subtracted, so no gate can overflow or cancel.

The columns of S are independent. So the forward pass sweeps 16 channels at a time, in the lanes of a vector, and so
does the backward pass for the values. Once w and its gradient are known the rows are independent too, and a last sweep
takes 16 keys at a time. No sweep sums across lanes.

A tile of the state stays in registers for a segment of steps. Only w needs all the tiles at every step.
Keys come in multiples of 8. (i, h) is one sample's one head, and G is the gradient with respect to S.
"""

from seqbench_baselines.kernels.compiler import inlined
from seqbench_baselines.kernels.lanes import LANES, ROWS, Lanes, Tile, dot, fma, full, if_less, magnitude, total
from seqbench_baselines.kernels.memory import (
    Array,
    column,
    load,
    numbers,
    prefetch,
    store,
    swap_subnormal_mode,
    tiles,
    vectors,
)
from seqbench_baselines.kernels.norms import normalize_head
from seqbench_baselines.kernels.special import exp_parts

SEGMENT = 16
UNIT_EPS = 1e-6
_NEAR = 256
_Z, _DY, _DW, _W = range(4)


@inlined
def _clear(scratch: Array) -> None:
    for row in range(scratch.size // LANES):
        vectors(scratch, (0,))[row] = full(0)


@inlined
def _rounded(log_decay: Lanes, owed: Lanes, slightest: float) -> tuple[Lanes, Lanes]:
    power, rest = exp_parts(log_decay)
    rest += owed * (1.0 + rest)
    rounded = if_less(magnitude(rest), slightest, 1.0, 1.0 + rest)
    return power * rounded, rest - (rounded - 1.0)


@inlined
def _decays(i: int, h: int, log_decay: Array, decay: Array) -> None:
    """α. What rounding takes from one decay is given to the next, or it would add up along the row.

    Far into a row, decays too slight to change a float32 evenly are saved up in the same way.
    """
    length, n = decay.shape
    shared = log_decay.shape[3] == 1
    done = min(length, _NEAR) // LANES * LANES if shared else 0
    owed = full(0)
    for start in range(0, done, LANES):  # A vector holds 16 steps here, so rounding goes to the 16th step after.
        steps = numbers(decay, (start,))
        for step in range(LANES):
            steps[step] = numbers(log_decay, (i, h, start + step))[0]
        vectors(decay, (start,))[0], owed = _rounded(vectors(decay, (start,))[0], owed, 0.0)
        for step in range(LANES - 1, -1, -1):
            vectors(decay, (start + step,))[0] = full(steps[step])
    for c in range(0, n, LANES):
        owed = full(0)
        for t in range(0 if c else done, length):
            if shared and c:
                vectors(decay, (t, c))[0] = vectors(decay, (t,))[0]
                continue
            prefetch(log_decay, (i, h, t + 2 * SEGMENT, c))
            x = full(numbers(log_decay, (i, h, t))[0]) if shared else load(log_decay, (i, h, t, c))
            vectors(decay, (t, c))[0], owed = _rounded(x, owed, 2.0**-17 if t >= _NEAR else 0.0)


@inlined
def _reader(i: int, h: int, t: int, r: int, k: Array, a: Array, decay: Array) -> Tile:
    return column(k, (i, h, t, r)) * column(decay, (t, r)) if a is None else column(a, (i, h, t, r))


@inlined
def _to_unit(i: int, h: int, q: Array, k: Array, scale: float, dq: Array, dk: Array, to_q: Array, to_k: Array) -> None:
    """Or, given the gradients of the unit vectors, those of q and k."""
    normalize_head(i, h, q, scale**-2, UNIT_EPS * scale**-2, 0.0, dq, to_q)
    normalize_head(i, h, k, 1.0, UNIT_EPS, 0.0, dk, to_k)


def forward(
    first: int, last: int, given_q: Array, given_k: Array, u: Array, log_decay: Array, a: Array, b: Array, beta: Array,
    scale: float, y: Array, reads: Array, unit_q: Array, unit_k: Array, decay: Array, state: Array, sums: Array,
) -> None:  # fmt: skip
    """Fills y, and `reads` with w."""
    (_, heads, length, n), mode = given_q.shape, swap_subnormal_mode(-1)
    q, k = (unit_q, unit_k) if scale else (given_q, given_k)
    span, outputs = SEGMENT if reads is None else 1, vectors(sums, (0,))
    _clear(sums)
    for job in range(first, last):
        i, h = job // heads, job % heads
        _decays(i, h, log_decay, decay)
        if scale:
            _to_unit(i, h, given_q, given_k, scale, None, None, q, k)
        for c in range(0, u.shape[3], LANES):
            _clear(state)
            for start in range(0, length, span):
                steps = min(span, length - start) if reads is None else 1
                if reads is not None:
                    w = full(0)
                    for r in range(0, n, ROWS):
                        w += dot(_reader(i, h, start, r, k, a, decay), tiles(state, (r,))[0])
                    store(reads, (i, h, start, c), w)
                for r in range(0, n, ROWS):
                    s = tiles(state, (r,))[0]
                    for step in range(steps):
                        t = start + step
                        prefetch(q, (i, h, t + SEGMENT, r))
                        prefetch(k, (i, h, t + SEGMENT, r))
                        prefetch(u, (i, h, t + SEGMENT, c))
                        z = load(u, (i, h, t, c))
                        if beta is not None:
                            z = numbers(beta, (i, h, t))[0] * (z if reads is None else z - w)
                        written = column(k, (i, h, t, r)) * z
                        if b is not None:
                            written += column(b, (i, h, t, r)) * w
                        s = fma(column(decay, (t, r)), s, written)
                        outputs[step] += dot(column(q, (i, h, t, r)), s)
                    tiles(state, (r,))[0] = s
                for step in range(steps):
                    prefetch(y, (i, h, start + step + SEGMENT, c))
                    store(y, (i, h, start + step, c), outputs[step])
                    outputs[step] = full(0)
    swap_subnormal_mode(mode)


@inlined
def _add(sums: Array, i: int, h: int, t: int, c: int, part: float) -> None:
    """One step's sum over vectors, which starts anew where c is 0."""
    numbers(sums, (i, h, t))[0] = numbers(sums, (i, h, t))[0] + part if c else part


@inlined
def _advance(s: Tile, i: int, h: int, t: int, c: int, v: int, k: Array, b: Array, decay: Array, kept: Array) -> Tile:
    """One step, for the keys from c on and the channels from v on."""
    written = column(kept, (t, _Z, v)) * load(k, (i, h, t, c))
    if b is not None:
        written += column(kept, (t, _W, v)) * load(b, (i, h, t, c))
    return fma(vectors(decay, (t, c))[0], s, written)


def backward(
    first: int, last: int, given_q: Array, given_k: Array, u: Array, log_decay: Array, a: Array, b: Array, beta: Array,
    scale: float, reads: Array, dy: Array, dq: Array, dk: Array, du: Array, d_log_decay: Array, da: Array, db: Array,
    d_beta: Array, unit_q: Array, unit_k: Array, decay: Array, state: Array, sums: Array, kept: Array, starts: Array,
    history: Array,
) -> None:  # fmt: skip
    """Fills the gradients."""
    mode = swap_subnormal_mode(-1)
    q, k = (unit_q, unit_k) if scale else (given_q, given_k)
    for job in range(first, last):
        i, h = job // u.shape[1], job % u.shape[1]
        _decays(i, h, log_decay, decay)
        if scale:
            _to_unit(i, h, given_q, given_k, scale, None, None, q, k)
        _by_channels(i, h, q, k, u, a, b, beta, reads, dy, du, d_beta, decay, state, sums, kept)
        _by_keys(i, h, q, k, a, b, reads, dq, dk, d_log_decay, da, db, decay, state, sums, kept, starts, history)
        if scale:
            _to_unit(i, h, given_q, given_k, scale, dq, dk, dq, dk)
    swap_subnormal_mode(mode)


@inlined
def _by_channels(
    i: int, h: int, q: Array, k: Array, u: Array, a: Array, b: Array, beta: Array, reads: Array, dy: Array,
    du: Array, d_beta: Array, decay: Array, state: Array, sums: Array, kept: Array,
) -> None:  # fmt: skip
    """The gradients of u and β. It fills `kept` with what `_by_keys` needs of each step."""
    length, n = len(decay), q.shape[3]
    span, to_z = SEGMENT if reads is None else 1, vectors(sums, (0,))
    _clear(sums)
    for c in range(0, u.shape[3], LANES):
        _clear(state)
        for start in range(length - 1, -1, -span):
            steps, dw = min(span, start + 1) if reads is None else 1, full(0)
            for r in range(0, n, ROWS):
                g = tiles(state, (r,))[0]
                for step in range(steps):
                    t = start - step
                    prefetch(q, (i, h, t - SEGMENT, r))
                    prefetch(k, (i, h, t - SEGMENT, r))
                    g = fma(column(q, (i, h, t, r)), load(dy, (i, h, t, c)), g)
                    to_z[step] += dot(column(k, (i, h, t, r)), g)
                    if b is not None:
                        dw += dot(column(b, (i, h, t, r)), g)
                    g *= column(decay, (t, r))
                tiles(state, (r,))[0] = g
            for step in range(steps):
                t = start - step
                prefetch(u, (i, h, t - SEGMENT, c))
                prefetch(dy, (i, h, t - 2 * SEGMENT, c))
                prefetch(du, (i, h, t - SEGMENT, c))
                z, dz = load(u, (i, h, t, c)), to_z[step]
                to_z[step] = full(0)
                if reads is not None:
                    prefetch(reads, (i, h, t - SEGMENT, c))
                    w = load(reads, (i, h, t, c))
                    if beta is not None:
                        z, dw = z - w, -numbers(beta, (i, h, t))[0] * dz
                    for r in range(0, n, ROWS):
                        tiles(state, (r,))[0] = fma(_reader(i, h, t, r, k, a, decay), dw, tiles(state, (r,))[0])
                    vectors(kept, (t, _DW, c))[0] = dw
                    if b is not None:
                        vectors(kept, (t, _W, c))[0] = w
                if beta is not None:
                    _add(d_beta, i, h, t, c, total(dz * z))
                    z, dz = numbers(beta, (i, h, t))[0] * z, numbers(beta, (i, h, t))[0] * dz
                vectors(kept, (t, _Z, c))[0], vectors(kept, (t, _DY, c))[0] = z, load(dy, (i, h, t, c))
                store(du, (i, h, t, c), dz)


@inlined
def _by_keys(
    i: int, h: int, q: Array, k: Array, a: Array, b: Array, reads: Array, dq: Array, dk: Array, d_log_decay: Array,
    da: Array, db: Array, decay: Array, state: Array, sums: Array, kept: Array, starts: Array, history: Array,
) -> None:  # fmt: skip
    """The other gradients.

    S is made again twice: to find where each segment starts, and then by segments from the last, with every step kept.
    """
    length, n, segments, channels = len(decay), q.shape[3], starts.shape[0], starts.shape[1]
    to_q, to_k, to_alpha = vectors(sums, (0,)), vectors(sums, (1,)), vectors(sums, (2,))
    to_a, to_b, before = vectors(sums, (3,)), vectors(sums, (4,)), tiles(history, (0,))
    for c in range(0, n, LANES):
        _clear(state)
        for v in range(0, channels, ROWS):
            tiles(starts, (0, v))[0] = tiles(state, (v,))[0]
        for segment in range(segments - 1):
            for v in range(0, channels, ROWS):
                s = tiles(starts, (segment, v))[0]
                for t in range(segment * SEGMENT, (segment + 1) * SEGMENT):
                    s = _advance(s, i, h, t, c, v, k, b, decay, kept)
                tiles(starts, (segment + 1, v))[0] = s

        for segment in range(segments - 1, -1, -1):
            start = segment * SEGMENT
            steps = min(SEGMENT, length - start)
            _clear(sums)
            for v in range(0, channels, ROWS):
                s, g = tiles(starts, (segment, v))[0], tiles(state, (v,))[0]
                for step in range(steps):
                    before[step] = s
                    s = _advance(s, i, h, start + step, c, v, k, b, decay, kept)
                    to_q[step] += dot(column(kept, (start + step, _DY, v)), s)
                for step in range(steps - 1, -1, -1):
                    t = start + step
                    g = fma(column(kept, (t, _DY, v)), load(q, (i, h, t, c)), g)
                    to_k[step] += dot(column(kept, (t, _Z, v)), g)
                    if reads is not None:
                        dw = column(kept, (t, _DW, v))
                        if b is None:
                            g = fma(dw, load(k, (i, h, t, c)), g)
                            to_k[step] += dot(dw, before[step]) * vectors(decay, (t, c))[0]
                    to_alpha[step] += dot(before[step], g)
                    if b is not None:
                        to_b[step] += dot(column(kept, (t, _W, v)), g)
                        to_a[step] += dot(dw, before[step])
                        g = fma(dw, load(a, (i, h, t, c)), g * vectors(decay, (t, c))[0])
                    else:
                        g *= vectors(decay, (t, c))[0]
                tiles(state, (v,))[0] = g

            for step in range(steps):
                t = start + step
                prefetch(dq, (i, h, t - SEGMENT, c))
                prefetch(dk, (i, h, t - SEGMENT, c))
                store(dq, (i, h, t, c), to_q[step])
                store(dk, (i, h, t, c), to_k[step])
                if b is not None:
                    store(da, (i, h, t, c), to_a[step])
                    store(db, (i, h, t, c), to_b[step])
                by_log = to_alpha[step] * vectors(decay, (t, c))[0]
                if d_log_decay.shape[3] == 1:
                    _add(d_log_decay, i, h, t, c, total(by_log))
                else:
                    prefetch(d_log_decay, (i, h, t - SEGMENT, c))
                    store(d_log_decay, (i, h, t, c), by_log)
