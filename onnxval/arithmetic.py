"""The arithmetic that a runtime may use besides the graph's own types. Runtimes state it, and allowances admit it."""

from dataclasses import dataclass, replace

# The values of the option `precision`, the finest first, with their names in a sentence.
FORMATS = {"f32": "float32", "tf32": "TF32", "f16": "float16", "bf16": "bfloat16"}
_HALVES = ("f16", "bf16")


@dataclass(frozen=True)
class Arithmetic:
    """`tf32` admits TF32 in convolutions and matrix products.

    `low_precision` admits int8 activations and float16 sums inside them.
    `storage` admits that any tensor of a finer type is held and computed in "f32", "f16" or "bf16".
    """

    tf32: bool = False
    low_precision: bool = False
    storage: str | None = None

    @classmethod
    def of(cls, precision: str) -> "Arithmetic":
        return cls(tf32=precision == "tf32", storage=precision if precision in _HALVES else None)

    @property
    def format(self) -> str | None:
        """The format below float32 that is the runtime's own choice, and not what the graph's types call for."""
        if self.storage in _HALVES:
            return self.storage
        return "tf32" if self.tf32 and not self.low_precision else None


PLAIN = Arithmetic()


def with_half_sums(arithmetic: Arithmetic, is_low: bool) -> list[Arithmetic]:
    """For a runtime whose kernels may also sum in float16: where it holds tensors so, or the region `is_low`."""
    summing = [replace(arithmetic, low_precision=True)] * (is_low or arithmetic.storage == "f16")
    return [arithmetic] * (arithmetic != PLAIN) + summing
