"""A vector of 16 floats for Numba, and its arithmetic. LLVM fits it to the registers of any CPU.

Numba's own vectorizer wants long loops over arrays, and these layers have heads of 16 numbers.

A tile is 8 vectors, few enough to stay in registers. Inside a kernel, + - * / work on numbers, vectors and tiles, and
broadcast the smaller to the larger. memory.py moves them to and from arrays.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES, ROWS = 16, 8
Lanes = Any
Tile = Any

INT = ir.IntType(32)
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT, LANES)


class _Block(types.Type):  # type: ignore[misc]
    """Numba's type for a vector or a tile."""


VECTOR, TILE = _Block("Lanes"), _Block("Tile")
register_model(_Block)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS if kind == VECTOR else ir.ArrayType(FLOATS, ROWS))
)


def repeat(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, INT(0))
    return builder.shuffle_vector(vector, vector, INTS(None))


def call(builder: Any, name: str, returns: Any, *values: Any, **options: Any) -> Any:
    """One of LLVM's intrinsics."""
    kind = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values, **options)


def _widest(*kinds: Any) -> Any:
    return TILE if TILE in kinds else VECTOR


def _lowered(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's form of `emit(builder, *vectors)`, which is applied to each row if any argument is a tile."""

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        def vector(kind: Any, value: Any, row: int) -> Any:
            if kind == TILE:
                return builder.extract_value(value, row)
            return value if kind == VECTOR else repeat(builder, context.cast(builder, value, kind, types.float32))

        def result(row: int) -> Any:
            return emit(builder, *(vector(*argument, row) for argument in zip(signature.args, values, strict=True)))

        return cgutils.pack_array(builder, [*map(result, range(ROWS))]) if TILE in signature.args else result(0)

    return lower


def _define(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda x, y: _widest(x, y) if {x, y} & {VECTOR, TILE} else None)
    lower = _lowered(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=("contract", "nsz")))
    for kinds in ((_Block, _Block), (_Block, types.Number), (types.Number, _Block)):
        lower_builtin(function, *kinds)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)


@intrinsic
def full(_: Any, x: Any) -> Any:
    return VECTOR(x), _lowered(lambda builder, x: x)


@intrinsic
def magnitude(_: Any, x: Any) -> Any:
    return VECTOR(x), _lowered(lambda builder, x: call(builder, "fabs.v16f32", FLOATS, x))


@intrinsic
def root(_: Any, x: Any) -> Any:
    return VECTOR(x), _lowered(lambda builder, x: call(builder, "sqrt.v16f32", FLOATS, x))


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """x·y + z, rounded once if the CPU can."""
    return _widest(x, y, z)(x, y, z), _lowered(lambda builder, *xyz: call(builder, "fmuladd.v16f32", FLOATS, *xyz))


@intrinsic
def if_less(_: Any, x: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """A NaN in x gives `otherwise`."""

    def emit(builder: Any, x: Any, limit: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", x, limit), then, otherwise)

    return VECTOR(x, limit, then, otherwise), _lowered(emit)


@intrinsic
def as_exponent(_: Any, x: Any) -> Any:
    """The floats whose exponent fields are the lowest bits of x."""

    def emit(builder: Any, x: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(x, INTS), INTS([23] * LANES)), FLOATS)

    return VECTOR(x), _lowered(emit)


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of the lanes."""

    def emit(builder: Any, x: Any) -> Any:
        zero = ir.FloatType()(-0.0)
        return call(builder, "vector.reduce.fadd.v16f32", zero.type, zero, x, fastmath=("reassoc",))

    return types.float32(x), _lowered(emit)


@intrinsic
def dot(_: Any, x: Any, y: Any) -> Any:
    """Σ x[r]·y[r] over the rows of two tiles. Two sums take turns, so that an addition need not wait for the last."""

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        pairs = list(zip(*(cgutils.unpack_tuple(builder, tile, ROWS) for tile in values), strict=True))
        one, other = (builder.fmul(*pair) for pair in pairs[:2])
        for pair in pairs[2:]:
            one, other = other, call(builder, "fmuladd.v16f32", FLOATS, *pair, one)
        return builder.fadd(one, other)

    return VECTOR(TILE, TILE), lower
