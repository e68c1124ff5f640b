"""The keyed noise: a hash of seed, position and token id. Saved seeds rest on it, so it must never change."""

import mlx.core as mx

_MASK = 2**64 - 1


def noise_key(seed: int, position: int) -> int:
    """The 64 bits that a row's noise depends on. The host works them out; the kernels need only 32-bit operations."""
    return _split_mix(_split_mix(int(seed)) + int(position))


def noise_bits(key_low: mx.array, key_high: mx.array, ids: mx.array) -> mx.array:
    """23 random bits for each id. All arrays are uint32."""
    return _mix(_mix(ids ^ key_low) + key_high) >> 9


def gumbel(bits: mx.array) -> mx.array:
    uniform = (bits.astype(mx.float32) + 0.5) * 2.0**-23  # exact in float32, and never 0 or 1
    return -mx.log(-mx.log(uniform))


def _split_mix(value: int) -> int:
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def _mix(value: mx.array) -> mx.array:
    value = (value ^ value >> 16) * mx.array(0x7FEB352D, mx.uint32)
    value = (value ^ value >> 15) * mx.array(0x846CA68B, mx.uint32)
    return value ^ value >> 16
