"""The formats as their definitions state them, in NumPy."""

import ml_dtypes
import numpy as np

FP8 = ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def by_blocks(function, matrices, block):
    """Apply `function` to each block of each matrix [..., N, K], partial blocks too."""
    out, (height, width) = np.empty(matrices.shape, np.float32), block
    for index in np.ndindex(matrices.shape[:-2]):
        for row in range(0, matrices.shape[-2], height):
            for column in range(0, matrices.shape[-1], width):
                place = (*index, slice(row, row + height), slice(column, column + width))
                out[place] = function(matrices[place].astype(np.float32))
    return out


def fp8(values):
    scale = np.abs(values).max() / np.float32(448)
    return (values / scale).astype(FP8).astype(np.float32) * scale


def symmetric(limit):
    def rounded(values):
        scale = np.abs(values).max() / np.float32(limit)
        return np.round(values / scale) * scale

    return rounded


def asymmetric_int4(values):
    low, high = min(values.min(), 0), max(values.max(), 0)
    scale = (high - low) / np.float32(15)
    zero = np.round(-low / scale)
    return (np.clip(np.round(values / scale) + zero, 0, 15) - zero) * scale


def mxfp4(values):
    scale = 2 ** np.ceil(np.log2(np.abs(values).max() / 6))
    return (values / scale).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scale


def nvfp4(values):
    """Of a whole matrix, since its largest value sets the unit of the groups' scales."""
    unit = np.abs(values).max() / np.float32(6 * 448)

    def group(values):
        scale = max(np.abs(values).max() / 6 / unit, 2**-9)
        scale = np.float32(scale).astype(FP8).astype(np.float32) * unit
        return (values / scale).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype("f4") * scale

    return by_blocks(group, values, (1, 16))


def two_to_a_byte(codes, axis):
    """The even index goes in the low nibble."""
    codes = np.moveaxis(codes, axis, 0)
    return np.moveaxis(codes[0::2] | codes[1::2] << 4, 0, axis)
