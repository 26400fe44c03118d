"""What the processor that Numba compiles for can do. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override it."""

from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm
from numba.core import codegen, config

LANES = 16  # floats in one of our vectors, on every target; LLVM splits it over narrower registers
PLANES = 4  # vectors side by side in a tile
PANEL = PLANES * LANES  # columns of a weight panel, and keys in an attention tile


@dataclass(frozen=True)
class Target:
    name: str
    registers: int  # how many of our vectors fit in the register file
    fused: bool  # multiply and add with one rounding
    widens_half: bool  # float16 to float32 in hardware
    dot: str  # how it multiplies bytes
    multiplies_pairs: bool = False  # of bfloat16, and faster than floats

    @property
    def tile_rows(self) -> int:
        """Six rows hide the latency of a multiply-add; two registers stay free for the operands."""
        return min(6, self.registers - 2)


def _linux_reports_dot() -> bool:
    """LLVM can then use the instruction too, provided that it knows the processor by name."""
    is_host, report = config.CPU_NAME is None and config.CPU_FEATURES is None, Path("/proc/cpuinfo")
    return is_host and CPU != "generic" and report.exists() and "asimddp" in report.read_text()


def _detect() -> Target:
    features = set(FEATURES.split(","))
    if TRIPLE.startswith(("aarch64", "arm64")):
        has_dot = "+dotprod" in features or "apple" in TRIPLE or _linux_reports_dot()  # LLVM seldom lists it
        return Target("NEON", registers=8, fused=True, widens_half=True, dot="NEON" if has_dot else "portable")
    if "+avx512f" in features:
        dot = "VNNI" if "+avx512vnni" in features else "AVX2"
        pairs = "+avx512bf16" in features and CPU.startswith("znver")  # only there is it known to pay
        return Target("AVX-512", registers=32, fused=True, widens_half=True, dot=dot, multiplies_pairs=pairs)
    if {"+avx2", "+fma"} <= features:
        dot = "VNNI-256" if "+avxvnni" in features else "AVX2"
        return Target("AVX2", registers=8, fused=True, widens_half="+f16c" in features, dot=dot)
    return Target("generic", registers=4, fused=False, widens_half=False, dot="portable")


TRIPLE: str = llvm.get_process_triple()
CPU: str = config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
TARGET = _detect()
TILE_ROWS = TARGET.tile_rows
