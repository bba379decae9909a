"""Fixed-length SIMD vectors as Numba values, for loops too short or irregular for LLVM to auto-vectorise.

LLVM splits a vector over the registers that the processor has. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from spicefast_kernels import Array, kernel


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: _Vector) -> None:
        super().__init__(
            manager,
            vector_type,
            ir.VectorType(manager.lookup(vector_type.dtype).get_value_type(), vector_type.lanes),
        )


def copy_aligned(array: Array) -> Array:
    """Return a copy that starts on a cache line, so that a vector's load does not straddle two."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _define_intrinsic(typer: Callable[..., Any]) -> Any:
    return intrinsic(prefer_literal=True)(typer)


def _emit_address(context: Any, builder: Any, signature: Any, args: Any, pointee_type: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), pointee_type.as_pointer())


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """In an intrinsic, return a vector with `value` in every lane."""
    first_lane = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(ir.IntType(32), lanes)(None))


def _emit_call(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


@_define_intrinsic
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Return `lanes` elements from flat index `offset` of a contiguous array. `lanes` must be a constant."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = context.get_value_type(signature.return_type)
        return builder.load(_emit_address(context, builder, signature, args, vector_type), align=1)

    return _Vector(array.dtype, lanes.literal_value)(array, types.intp, lanes), generate


@_define_intrinsic
def load_masked(_: Any, array: Any, offset: Any, count: Any, lanes: Any) -> Any:
    """Like `load` for int32, but read only the first `count` elements. The other lanes are -1."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = context.get_value_type(signature.return_type)
        lane_count = lanes.literal_value
        limit = splat(builder, builder.trunc(args[2], vector_type.element), lane_count)
        mask = builder.icmp_signed("<", vector_type(list(range(lane_count))), limit)
        address = _emit_address(context, builder, signature, args, vector_type)
        name = f"llvm.masked.load.v{lane_count}i32.p0"
        return _emit_call(
            builder, name, vector_type, address, ir.IntType(32)(4), mask, vector_type([-1] * lane_count)
        )

    return _Vector(types.int32, lanes.literal_value)(array, types.intp, types.intp, lanes), generate


@_define_intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to load the element at flat index `offset` into the cache. Any `offset` is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_address(context, builder, signature, args, ir.IntType(8))
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(ir.IntType(32), (0, 3, 1)))

    return types.void(array, types.intp), generate


def _emit_conversion(builder: Any, value: Any, element_type: Any) -> Any:
    """Convert the lanes of `value` to `element_type`. Floats must be in its range. Integers are signed."""
    source_type = value.type.element
    target_type = ir.VectorType(element_type, value.type.count)
    if source_type == element_type:
        return value
    if not isinstance(element_type, ir.IntType):
        return builder.sitofp(value, target_type)
    if not isinstance(source_type, ir.IntType):
        value = builder.fptosi(value, ir.VectorType(ir.IntType(32), target_type.count))
    return builder.trunc(value, target_type)


@_define_intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write the lanes from flat index `offset`, truncated to the array's type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = _emit_conversion(builder, args[2], context.get_value_type(array.dtype))
        builder.store(value, _emit_address(context, builder, signature, args, value.type), align=1)

    return types.void(array, types.intp, vector), generate


@_define_intrinsic
def to_float32(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_conversion(builder, args[0], ir.FloatType())

    return _Vector(types.float32, vector.lanes)(vector), generate


@_define_intrinsic
def zero_extend(_: Any, vector: Any) -> Any:
    """Convert uint8 lanes to int32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(args[0], context.get_value_type(signature.return_type))

    return _Vector(types.int32, vector.lanes)(vector), generate


@_define_intrinsic
def bitcast(_: Any, vector: Any) -> Any:
    """Reinterpret float32 lanes as int32, or int32 lanes as float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    result_dtype = types.int32 if vector.dtype == types.float32 else types.float32
    return _Vector(result_dtype, vector.lanes)(vector), generate


@_define_intrinsic
def pop_max(_: Any, vector: Any) -> Any:
    """Return the first lane that holds the maximum int32, that value, and `vector` with that lane -1."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (value,) = args
        lane_count = vector.lanes
        max_value = _emit_call(
            builder, f"llvm.vector.reduce.smax.v{lane_count}i32", value.type.element, value
        )
        bits = builder.bitcast(
            builder.icmp_signed("==", value, splat(builder, max_value, lane_count)), ir.IntType(lane_count)
        )
        lane = _emit_call(builder, f"llvm.cttz.i{lane_count}", bits.type, bits, ir.IntType(1)(1))
        lane = builder.trunc(builder.zext(lane, ir.IntType(64)), value.type.element)
        is_max_lane = builder.icmp_signed(
            "==", value.type(list(range(lane_count))), splat(builder, lane, lane_count)
        )
        remaining = builder.select(is_max_lane, value.type([-1] * lane_count), value)
        return context.make_tuple(builder, signature.return_type, [lane, max_value, remaining])

    return types.Tuple([types.int32, types.int32, vector])(vector), generate


@_define_intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Sum float32 lanes, whose count is a power of two, in the same order on every processor."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (value,) = args
        size = vector.lanes
        while size := size // 2:
            value = builder.fadd(
                *(_emit_shuffle(builder, value, value, range(n, n + size)) for n in (0, size))
            )
        return builder.extract_element(value, ir.IntType(32)(0))

    return vector.dtype(vector), generate


@_define_intrinsic
def absolute(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_call(builder, f"llvm.fabs.v{vector.lanes}f32", args[0].type, args[0])

    return vector(vector), generate


@_define_intrinsic
def zero_unless_above(_: Any, vector: Any, threshold: Any) -> Any:
    """Keep the float32 lanes that are above `threshold`, and set the others to 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_above = builder.fcmp_ordered(">", args[0], splat(builder, args[1], vector.lanes))
        return builder.select(is_above, args[0], args[0].type(None))

    return vector(vector, types.float32), generate


def _emit_shuffle(builder: Any, left: Any, right: Any, lanes: Iterable[int]) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def _emit_concatenation(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        parts = [
            _emit_shuffle(builder, a, b, range(2 * a.type.count))
            for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


@_define_intrinsic
def multiply_add_quads(_: Any, vector: Any, quad: Any) -> Any:
    """Return the dot product of each group of four int8 lanes with the four uint8 bytes of `quad`.

    The magnitude of each lane must be at most 64.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chunk_type = ir.VectorType(ir.IntType(8), 32)
        wide_type = ir.VectorType(ir.IntType(32), 32)
        pair_sum_type = ir.VectorType(ir.IntType(16), 16)
        result_type = ir.VectorType(ir.IntType(32), 8)
        quads = builder.bitcast(splat(builder, args[1], 8), chunk_type)
        sums = []
        for start in range(0, vector.lanes, 32):
            weights = _emit_shuffle(builder, args[0], args[0], range(start, start + 32))
            # LLVM does not select these two instructions from the portable code below.
            if "+avx2" in context.codegen().magic_tuple()[2]:
                pairs = _emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", pair_sum_type, quads, weights)
                sums.append(
                    _emit_call(builder, "llvm.x86.avx2.pmadd.wd", result_type, pairs, pair_sum_type([1] * 16))
                )
            else:
                products = builder.mul(builder.zext(quads, wide_type), builder.sext(weights, wide_type))
                sums.append(
                    reduce(
                        builder.add,
                        (_emit_shuffle(builder, products, products, range(n, 32, 4)) for n in range(4)),
                    )
                )
        return _emit_concatenation(builder, sums)

    return _Vector(types.int32, vector.lanes // 4)(vector, types.int32), generate


@_define_intrinsic
def multiply_lanes(_: Any, vector: Any, factor: Any) -> Any:
    """Multiply each lane by the scalar `factor`. For int32, return the dot products of the int16 pairs."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factors = splat(builder, context.cast(builder, args[1], factor, vector.dtype), vector.lanes)
        if vector.dtype == types.float32:
            return builder.fmul(args[0], factors, flags=["contract"])
        size = 2 * vector.lanes
        int16_operands = (builder.bitcast(x, ir.VectorType(ir.IntType(16), size)) for x in (args[0], factors))
        products = builder.mul(
            *(builder.sext(x, ir.VectorType(ir.IntType(32), size)) for x in int16_operands)
        )
        return builder.add(*(_emit_shuffle(builder, products, products, range(n, size, 2)) for n in range(2)))

    return vector(vector, factor), generate


@_define_intrinsic
def interleave(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Interleave four vectors of 32 bytes into quads, which hold one byte of each vector.

    x86's unpack instructions work within 128-bit halves, so quad `n` is from lane `INTERLEAVE_ORDER[n]`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def unpack(left: Any, right: Any, size: int, offset: int) -> Any:
            starts = (half + offset + start for half in (0, 16) for start in range(0, 8, size))
            return _emit_shuffle(
                builder,
                left,
                right,
                (start + n + j for start in starts for n in (0, 32) for j in range(size)),
            )

        pairs = [[unpack(args[n], args[n + 1], 1, offset) for n in (0, 2)] for offset in (0, 8)]
        return _emit_concatenation(
            builder, [unpack(left, right, 2, offset) for left, right in pairs for offset in (0, 8)]
        )

    return _Vector(a.dtype, 128)(a, a, a, a), generate


INTERLEAVE_ORDER = np.arange(32).reshape(2, 4, 4).transpose(1, 0, 2).ravel()


@_define_intrinsic
def transpose(_: Any, source: Any, starts: Any, first_row: Any, column: Any, out: Any) -> Any:
    """Transpose a block of 8 x 8 float32 elements, gathered from the flattened `source`.

    For `i` and `j` below 8, `out[column + j, first_row + i] = source[starts[first_row + i] + column + j]`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, starts, out = (
            context.make_array(signature.args[n])(context, builder, args[n]) for n in (0, 1, 4)
        )
        first_row = args[2]
        column = args[3]
        pointer_type = ir.VectorType(ir.FloatType(), 8).as_pointer()
        row_starts = (
            builder.load(builder.gep(starts.data, [builder.add(first_row, first_row.type(i))]))
            for i in range(8)
        )
        addresses = (builder.gep(source.data, [builder.add(start, column)]) for start in row_starts)
        rows = [builder.load(builder.bitcast(address, pointer_type), align=4) for address in addresses]
        # Swap the off-diagonal blocks of size 1, then 2, then 4.
        for size in 1, 2, 4:
            for i in (i for i in range(8) if not i & size):
                shuffle_mask = [j + (8 - size) * bool(j & size) for j in range(8)]
                pair = rows[i], rows[i + size]
                rows[i], rows[i + size] = (
                    _emit_shuffle(builder, *pair, [j + n for j in shuffle_mask]) for n in (0, size)
                )
        stride = builder.extract_value(out.shape, 1)
        for j, row in enumerate(rows):
            start = builder.add(builder.mul(builder.add(column, column.type(j)), stride), first_row)
            builder.store(row, builder.bitcast(builder.gep(out.data, [start]), pointer_type), align=4)

    return types.void(source, starts, types.intp, types.intp, out), generate


def _emit_bitmask(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), ir.IntType(64))


@_define_intrinsic
def compare_greater(_: Any, vector: Any, threshold: Any) -> Any:
    """Return a bitmask of the float32 lanes that are above `threshold`. Bit 0 is the first lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_bitmask(
            builder, builder.fcmp_ordered(">", args[0], splat(builder, args[1], vector.lanes))
        )

    return types.int64(vector, types.float32), generate


@_define_intrinsic
def compare_equal(_: Any, left: Any, right: Any) -> Any:
    """Return a bitmask of the lanes in which two integer vectors are equal."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_bitmask(builder, builder.icmp_signed("==", *args))

    return types.int64(left, left), generate


@_define_intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate


@_define_intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), generate


def _define_lanewise(float_operation: str, integer_operation: str) -> Any:
    """Return an intrinsic on a vector and a vector or scalar. `<` selects the minimum, `>` the maximum."""

    def typer(_: Any, left: Any, right: Any) -> Any:
        is_float = isinstance(left.dtype, types.Float)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = args
            if not isinstance(right, _Vector):
                b = splat(builder, context.cast(builder, b, right, left.dtype), left.lanes)
            if float_operation in "<>":
                return builder.select(
                    (builder.fcmp_ordered if is_float else builder.icmp_signed)(float_operation, a, b), a, b
                )
            return (
                getattr(builder, float_operation)(a, b, flags=["contract"])
                if is_float
                else getattr(builder, integer_operation)(a, b)
            )

        return left(left, right), generate

    return intrinsic(typer)


def _overload_operator(python_operator: Any, operation: Any) -> None:
    overload(python_operator)(lambda a, b: (lambda a, b: operation(a, b)) if isinstance(a, _Vector) else None)


minimum = _define_lanewise("<", "<")
maximum = _define_lanewise(">", ">")
_overload_operator(operator.add, _define_lanewise("fadd", "add"))
_overload_operator(operator.sub, _define_lanewise("fsub", "sub"))
_overload_operator(operator.rshift, _define_lanewise("ashr", "ashr"))
_overload_operator(operator.mul, _define_lanewise("fmul", "mul"))
_overload_operator(operator.truediv, _define_lanewise("fdiv", "sdiv"))


_LOG_2 = 0.6931471805599453
_MANTISSA_BITS = 23
# Adding this rounds a float32 to an integer, because the sum has no mantissa bits left for a fraction.
ROUNDING_BIAS = 1.5 * 2**_MANTISSA_BITS
_SQRT_HALF_BITS = 0x3F3504F3


@kernel
def exp(x: Any) -> Any:
    """Return e to the power of each lane of `x`, a float32 vector, after clipping it to [-80, 80]."""
    x = minimum(maximum(x, -80), 80)
    rounded = x * (1 / _LOG_2) + ROUNDING_BIAS
    exponent = rounded - ROUNDING_BIAS
    # 0.6875 has so few significant bits that its product with `exponent` is exact.
    remainder = x - exponent * 0.6875 - exponent * (_LOG_2 - 0.6875)
    series = remainder * (1 / 5040) + 1 / 720
    for coefficient in 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0:
        series = series * remainder + coefficient
    return series * bitcast((bitcast(rounded) + 127) * (1 << _MANTISSA_BITS))


@kernel
def log(x: Any) -> Any:
    """Return the natural logarithm of each lane of `x`, a float32 vector of values of at least 1e-37."""
    exponent = (bitcast(x) - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = bitcast(bitcast(x) - exponent * (1 << _MANTISSA_BITS))
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = square * (2 / 9) + 2 / 7
    for coefficient in 2 / 5, 2 / 3, 2.0:
        series = series * square + coefficient
    return series * ratio + to_float32(exponent) * _LOG_2
