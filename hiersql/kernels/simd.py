"""SIMD intrinsics: in a kernel, a whole matrix row as one value that stays in vector registers.

The row's width is a compile-time constant: the length of a tuple with one element per `SIMD_WIDTH` numbers. A row
supports +, -, * and / with another row or a scalar. LLVM maps it to the registers that the CPU has.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils

SIMD_WIDTH = 16  # the number of float32 in a cache line
_FAST_MATH_FLAGS = ("reassoc", "contract", "nsz")

# The result of `make_vector_count_type`.
VectorCount = tuple[int, ...]


def allocate_aligned(row_count: int, column_count: int) -> np.ndarray:
    """Return float32 zeros aligned to a cache line, so that a row spans as few cache lines as possible."""
    size = row_count * column_count
    buffer = np.zeros(size + SIMD_WIDTH, np.float32)
    offset = -buffer.ctypes.data // buffer.itemsize % SIMD_WIDTH
    return buffer[offset : offset + size].reshape(row_count, column_count)


def pad_to_simd_width(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` as contiguous float32, zero-padded to a multiple of `SIMD_WIDTH` columns. Copy only if needed."""
    padding = -matrix.shape[1] % SIMD_WIDTH
    if not padding and matrix.flags.c_contiguous and matrix.dtype == np.float32:
        return matrix
    padded = allocate_aligned(len(matrix), matrix.shape[1] + padding)
    padded[:, : matrix.shape[1]] = matrix
    return padded


def make_vector_count_type(column_count: int) -> VectorCount:
    """Return a tuple with one element per vector of a row. Its length is part of its numba type."""
    return (0,) * (column_count // SIMD_WIDTH)


class _RowType(numba.types.Type):
    """The numba type of `vector_count` vectors of `SIMD_WIDTH` floats."""

    def __init__(self, scalar_type: Any, vector_count: int) -> None:
        self.scalar_type = scalar_type
        self.vector_count = vector_count
        super().__init__(f"{vector_count} vectors of {scalar_type}")


def _get_vector_type(row_type: _RowType) -> ir.VectorType:
    element_type = {numba.float32: ir.FloatType(), numba.float64: ir.DoubleType()}[row_type.scalar_type]
    return ir.VectorType(element_type, SIMD_WIDTH)


@extending.register_model(_RowType)
class _RowModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, row_type: _RowType) -> None:
        # An array of vectors: one long LLVM vector is many times slower unless its length is a power of two.
        super().__init__(manager, row_type, ir.ArrayType(_get_vector_type(row_type), row_type.vector_count))


def _get_vector_addresses(
    context: Any, builder: Any, signature: Any, arguments: Any, row_type: _RowType
) -> list[Any]:
    """Return the address of each vector in the row `arguments[1]` of the matrix `arguments[0]`."""
    assert signature.args[0].layout == "C"
    matrix = cgutils.create_struct_proxy(signature.args[0])(context, builder, value=arguments[0])
    row = arguments[1]
    row_address = builder.gep(matrix.data, [builder.mul(row, row.type(row_type.vector_count * SIMD_WIDTH))])
    first_vector = builder.bitcast(row_address, _get_vector_type(row_type).as_pointer())
    return [cgutils.gep(builder, first_vector, index) for index in range(row_type.vector_count)]


def _get_operand_type(value_type: Any, row_type: _RowType) -> Any:
    """Return the type of an operand in an intrinsic's signature, to which numba casts the argument."""
    return row_type if isinstance(value_type, _RowType) else row_type.scalar_type


def _to_vectors(builder: Any, value: Any, value_type: Any, row_type: _RowType) -> list[Any]:
    """Return the vectors of a row, or a scalar broadcast to all lanes."""
    if value_type == row_type:
        return cgutils.unpack_tuple(builder, value, row_type.vector_count)
    zeros = _get_vector_type(row_type)(None)
    first_lane = builder.insert_element(zeros, value, ir.IntType(32)(0))
    broadcast = builder.shuffle_vector(first_lane, zeros, ir.VectorType(ir.IntType(32), SIMD_WIDTH)(None))
    return [broadcast] * row_type.vector_count


def _zip_operands(builder: Any, signature: Any, arguments: Any, row_type: _RowType) -> Any:
    left = _to_vectors(builder, arguments[0], signature.args[0], row_type)
    right = _to_vectors(builder, arguments[1], signature.args[1], row_type)
    return zip(left, right, strict=True)


def _define_load_vector(
    typing_context: Any, matrix_type: Any, index_type: Any, vector_count_type: Any
) -> Any:
    """`load_vector(matrix, index, vector_count)` is that row of a contiguous matrix, or that block of a 1-D array."""
    row_type = _RowType(matrix_type.dtype, len(vector_count_type))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses = _get_vector_addresses(context, builder, signature, arguments, row_type)
        return cgutils.pack_array(builder, [builder.load(address, align=4) for address in addresses])

    return row_type(matrix_type, numba.int64, vector_count_type), generate_code


def _define_store_vector(typing_context: Any, matrix_type: Any, index_type: Any, row_type: Any) -> Any:
    """`store_vector(matrix, index, row)` writes `row` to `matrix[index]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        addresses = _get_vector_addresses(context, builder, signature, arguments, row_type)
        for index, address in enumerate(addresses):
            builder.store(builder.extract_value(arguments[2], index), address, align=4)

    return numba.void(matrix_type, numba.int64, row_type), generate_code


def _define_sum_lanes(typing_context: Any, row_type: Any) -> Any:
    """`sum_lanes(row)` is the sum of the row's elements."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = _to_vectors(builder, arguments[0], row_type, row_type)
        while len(vectors) > 1:
            vectors = [*vectors[2:], builder.fadd(*vectors[:2], flags=_FAST_MATH_FLAGS)]
        vector_type = vectors[0].type
        reduction = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(vector_type.element, [vector_type.element, vector_type]),
            f"llvm.vector.reduce.fadd.v{SIMD_WIDTH}f{row_type.scalar_type.bitwidth}",
        )
        return builder.call(reduction, [vector_type.element(0), vectors[0]], fastmath=_FAST_MATH_FLAGS)

    return row_type.scalar_type(row_type), generate_code


def _define_compare_at_least(typing_context: Any, row_type: Any, threshold_type: Any) -> Any:
    """`compare_at_least(row, threshold)` is the bit mask of `row >= threshold`, for up to 64 elements."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask_type = ir.IntType(64)
        mask = mask_type(0)
        for index, operands in enumerate(_zip_operands(builder, signature, arguments, row_type)):
            vector_mask = builder.bitcast(builder.fcmp_ordered(">=", *operands), ir.IntType(SIMD_WIDTH))
            shifted = builder.shl(builder.zext(vector_mask, mask_type), mask_type(index * SIMD_WIDTH))
            mask = builder.or_(mask, shifted)
        return mask

    return numba.uint64(row_type, _get_operand_type(threshold_type, row_type)), generate_code


def _define_any_at_least(typing_context: Any, row_type: Any, threshold_type: Any) -> Any:
    """`any_at_least(row, threshold)` is whether `row >= threshold` anywhere. It is faster than the mask."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operand_pairs = _zip_operands(builder, signature, arguments, row_type)
        lanes = reduce(builder.or_, [builder.fcmp_ordered(">=", *operands) for operands in operand_pairs])
        mask_type = ir.IntType(SIMD_WIDTH)
        return builder.icmp_unsigned("!=", builder.bitcast(lanes, mask_type), mask_type(0))

    return numba.boolean(row_type, _get_operand_type(threshold_type, row_type)), generate_code


def _overload_operators(instruction: str, *operators: Callable[..., Any]) -> None:
    """Implement `operators` on rows by the element-wise LLVM `instruction`."""

    def define_instruction(typing_context: Any, left_type: Any, right_type: Any) -> Any:
        row_type = left_type if isinstance(left_type, _RowType) else right_type

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vectors = [
                getattr(builder, instruction)(*operands, flags=_FAST_MATH_FLAGS)
                for operands in _zip_operands(builder, signature, arguments, row_type)
            ]
            return cgutils.pack_array(builder, vectors)

        operand_types = [_get_operand_type(value_type, row_type) for value_type in (left_type, right_type)]
        return row_type(*operand_types), generate_code

    apply_instruction = extending.intrinsic(define_instruction)

    # numba requires the same signature as the lambda's, so there are no annotations.
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        if isinstance(left, _RowType) or isinstance(right, _RowType):
            return lambda left, right: apply_instruction(left, right)
        return None

    for function in operators:
        extending.overload(function, jit_options={"forceinline": True})(select_implementation)


load_vector: Any = extending.intrinsic(_define_load_vector)
store_vector: Any = extending.intrinsic(_define_store_vector)
sum_lanes: Any = extending.intrinsic(_define_sum_lanes)
any_at_least: Any = extending.intrinsic(_define_any_at_least)
compare_at_least: Any = extending.intrinsic(_define_compare_at_least)
_overload_operators("fadd", operator.add, operator.iadd)
_overload_operators("fsub", operator.sub, operator.isub)
_overload_operators("fmul", operator.mul)
_overload_operators("fdiv", operator.truediv)
