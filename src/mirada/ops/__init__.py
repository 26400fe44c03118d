"""The few operations that the network is written in, each in a PyTorch form (`plain`) and a Numba form (`cpu`)."""

from mirada.ops.interface import Heads, Ops, Rotation, Rows, ScoreBias
from mirada.ops.mask import Mask
from mirada.ops.plain import PLAIN, PlainOps

__all__ = ["PLAIN", "Heads", "Mask", "Ops", "PlainOps", "Rotation", "Rows", "ScoreBias"]
