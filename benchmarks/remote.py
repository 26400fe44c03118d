"""A handle on a worker, which is stopped between requests so that its threads can't spin in another's time."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from benchmarks.contenders import Contender
from benchmarks.places import CACHE, PEER_PYTHON, REPOSITORY
from benchmarks.rows import Row

NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NNCF_CI": "1", "CI": "true"}


class Unavailable(Exception):
    """An engine can't do a row. The message says why."""


class Remote:
    def __init__(
        self, contender: Contender, row: Row, threads: int, settings: dict[str, Any], **environment: str
    ) -> None:
        """Starts loading. `wait` for that before the first `run`."""
        self.log = CACHE / "logs" / f"{contender.name}.{row.name}.{'.'.join(map(str, settings.values()))}.log"
        self.log.parent.mkdir(parents=True, exist_ok=True)
        # NumPy's BLAS would be a second pool of spinning threads beside the engine's.
        limits = {"OMP_NUM_THREADS": str(threads), "RAYON_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [PEER_PYTHON if contender.is_peer else sys.executable, "-m", "benchmarks.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=REPOSITORY,
                env=os.environ | NO_TELEMETRY | limits | environment,
                process_group=0,  # the kernel hangs up on a stopped group whose parent dies
            )
        self._send(contender.module, row, threads, settings)

    def run(self, row: Row, inputs: list[Any], seed: int) -> tuple[float, list[Any]]:
        self.process.send_signal(signal.SIGCONT)
        self._send(row, inputs, seed)
        return self.wait()

    def wait(self) -> Any:
        try:
            error, result = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise Unavailable(f"its process ended with status {self.process.wait()}; see {self.log}") from None
        self.process.send_signal(signal.SIGSTOP)
        if error:
            raise Unavailable(f"{error.splitlines()[0][:160]}; see {self.log}")
        return result

    def close(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # with any converter that it started
        self.process.wait()

    def _send(self, *message: Any) -> None:
        with suppress(BrokenPipeError):  # `wait` reports it
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()
