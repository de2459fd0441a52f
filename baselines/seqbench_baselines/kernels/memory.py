"""Vectors and tiles to and from arrays, inside a kernel. Nothing checks bounds, beyond the end of a row.

An `index` is a tuple, whose missing entries are 0. An array's last axis must have unit stride.
"""

import platform
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from seqbench_baselines.kernels.lanes import FLOATS, INT, INTS, LANES, ROWS, TILE, VECTOR, call, repeat

Array = Any


def _address(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> tuple[Any, Any]:
    """Where array[index] is, and how many numbers its row has from there on. Missing indices are 0."""
    kind, index_kinds = signature.args[:2]
    array = context.make_array(kind)(context, builder, values[0])
    shape, strides = (cgutils.unpack_tuple(builder, sizes) for sizes in (array.shape, array.strides))
    index = [
        context.cast(builder, value, index_kind, types.intp)
        for value, index_kind in zip(cgutils.unpack_tuple(builder, values[1]), index_kinds, strict=True)
    ]
    index += [cgutils.intp_t(0)] * (kind.ndim - len(index))
    address = builder.bitcast(array.data, cgutils.voidptr_t)
    for i, stride in zip(index, [*strides[:-1], cgutils.intp_t(4)], strict=True):
        address = builder.gep(address, [builder.mul(i, stride)])
    return address, builder.sub(shape[-1], index[-1])


def _pointer(item: Any, array: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        address, _ = _address(context, builder, signature, values)
        return builder.bitcast(address, context.get_value_type(signature.return_type))

    return types.CPointer(item)(array, index), lower


@intrinsic
def numbers(_: Any, array: Any, index: Any) -> Any:
    """array[index] as a bare pointer to floats."""
    return _pointer(types.float32, array, index)


@intrinsic
def vectors(_: Any, array: Any, index: Any) -> Any:
    """array[index] as a bare pointer to vectors. Only for scratch arrays, which are aligned and padded."""
    return _pointer(VECTOR, array, index)


@intrinsic
def tiles(_: Any, array: Any, index: Any) -> Any:
    """The same, to tiles."""
    return _pointer(TILE, array, index)


@intrinsic
def column(_: Any, array: Any, index: Any) -> Any:
    """The 8 numbers from `index` on, each filling one row of a tile. The array's row must have them all."""

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        first = builder.bitcast(_address(context, builder, signature, values)[0], ir.FloatType().as_pointer())
        rows = [repeat(builder, builder.load(builder.gep(first, [INT(row)]))) for row in range(ROWS)]
        return cgutils.pack_array(builder, rows)

    return TILE(array, index), lower


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for array[index] to be brought into the cache. It may lie outside the array."""

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        address, _ = _address(context, builder, signature, values)
        call(builder, "prefetch.p0", ir.VoidType(), address, INT(0), INT(2), INT(1))
        return context.get_dummy_value()

    return types.none(array, index), lower


def _masked(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """A vector's address and the mask of its lanes within the row, once for each branch of the code to be written.

    AVX-512 has masks for nothing. Other CPUs get a branch for a whole vector, whose constant mask LLVM drops.
    """
    address, left = _address(context, builder, signature, values)
    address = builder.bitcast(address, FLOATS.as_pointer())
    inside = builder.icmp_signed("<", INTS(list(range(LANES))), repeat(builder, builder.trunc(left, INT)))
    if "+avx512f" in context.codegen().magic_tuple()[2]:
        yield address, inside
        return
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), likely=True) as (whole, part):
        with whole:
            yield address, inside.type([1] * LANES)
        with part:
            yield address, inside


def _load(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
    loaded, rest = cgutils.alloca_once(builder, FLOATS), values[2] if len(values) > 2 else FLOATS(None)
    for address, mask in _masked(context, builder, signature, values):
        builder.store(call(builder, "masked.load.v16f32.p0", FLOATS, address, INT(4), mask, rest), loaded)
    return builder.load(loaded)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The 16 numbers from `index` on, with zeros past the end of the row."""
    return VECTOR(array, index), _load


@intrinsic
def load_over(_: Any, array: Any, index: Any, rest: Any) -> Any:
    """The same, with `rest` in place of the zeros."""
    return VECTOR(array, index, VECTOR), _load


@intrinsic
def store(_: Any, array: Any, index: Any, x: Any) -> Any:
    """Write as much of x as the row has room for."""

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        for address, mask in _masked(context, builder, signature, values):
            call(builder, "masked.store.v16f32.p0", ir.VoidType(), values[2], address, INT(4), mask)
        return context.get_dummy_value()

    return types.none(array, index, VECTOR), lower


def array_at(context: Any, builder: Any, kind: Any, address: Any, shape: Any, strides: Sequence[Any]) -> Any:
    """An array of float32 over memory that Python holds. `strides` count numbers, as torch's do."""
    array, size = context.make_array(kind)(context, builder), cgutils.intp_t(4)
    data, strides = builder.inttoptr(address, array.data.type), [builder.mul(stride, size) for stride in strides]
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
    return array._getvalue()


@intrinsic
def floats_at(_: Any, address: Any, size: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return array_at(context, builder, signature.return_type, values[0], list(values[1:]), [cgutils.intp_t(1)])

    return types.float32[::1](types.intp, types.intp), lower


@intrinsic
def integer_at(_: Any, address: Any, i: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return builder.load(builder.gep(builder.inttoptr(values[0], ir.IntType(64).as_pointer()), values[1:]))

    return types.int64(types.intp, types.intp), lower


@intrinsic
def swap_subnormal_mode(_: Any, mode: Any) -> Any:
    """Set x86's two flags that treat subnormal numbers as 0, and return them as they were. Elsewhere, do nothing.

    What decays passes through subnormal numbers, which cost a hundred times more. So a kernel turns them off with -1.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return values[0]
        register, flags = cgutils.alloca_once(builder, INT), INT(0x8040)
        call(builder, "x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(register, cgutils.voidptr_t))
        old = builder.load(register)
        builder.store(builder.xor(old, builder.and_(builder.xor(old, values[0]), flags)), register)
        call(builder, "x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(register, cgutils.voidptr_t))
        return old

    return types.int32(types.int32), lower
