"""The forms in which the kernels hold a matrix. Each is one file, with its packing and its inner product."""

from mirada.kernels.formats.floats import FloatMatrix
from mirada.kernels.formats.int8 import Int8Matrix
from mirada.kernels.formats.matrix import Matrix, Packer

FORMATS: dict[str, type[Matrix]] = {"float32": FloatMatrix, "int8": Int8Matrix}  # by the `precision` that asks for it

__all__ = ["FORMATS", "FloatMatrix", "Int8Matrix", "Matrix", "Packer"]
