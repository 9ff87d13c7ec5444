"""The limits of float16."""

LARGEST = 65504.0
# From here up a value rounds to infinity.
OVERFLOWS_AT = 65520.0
# Below the smallest normal value, each halving loses one of the eleven bits.
SMALLEST_NORMAL = 2.0**-14
SMALLEST = 2.0**-24
