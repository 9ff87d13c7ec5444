"""The arithmetic that a runtime may use besides the graph's own types. Runtimes state it, and allowances admit it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Arithmetic:
    """`tf32` admits TF32 in convolutions and matrix products.

    `low_precision` admits int8 activations and float16 sums inside them.
    """

    tf32: bool = False
    low_precision: bool = False


PLAIN = Arithmetic()
