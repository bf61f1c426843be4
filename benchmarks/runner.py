"""Starts each contestant in a process of its own, and collects what it measured."""

import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"


@dataclass
class Run:
    """One outcome for each problem that finished before the cap."""

    cap: int
    outcomes: list[dict[str, Any]] = field(default_factory=list)
    iterates: list[dict[str, Any]] = field(default_factory=list)

    def __getitem__(self, key: str) -> Any:
        return self.outcomes[0][key]

    @property
    def finished(self) -> bool:
        return bool(self.outcomes)

    @property
    def seconds(self) -> float:
        return self["seconds"] if self.finished else self.cap


def run(
    contestant: str,
    *problems: dict[str, Any],
    cap: int = 3600,
    repeat: bool = True,
    trace: bool = False,
    warm_up: dict[str, Any] | None = None,
    **options: Any,
) -> Run:
    """``contestant`` names a builder in ``benchmarks.contestants``, which gets the options."""
    print(" ", contestant, options or "", file=sys.stderr, flush=True)
    python = PEERS_PYTHON if contestant.startswith("peers.") else sys.executable
    job = {"contestant": contestant, "options": options, "problems": problems, "cap": cap}
    job |= {"repeat": repeat and not trace, "trace": trace, "warm_up": warm_up}
    result = Run(cap)
    with tempfile.TemporaryDirectory() as folder:
        job_path, output_path = Path(folder, "job"), Path(folder, "output")
        job_path.write_bytes(pickle.dumps(job))
        command = [str(python), "-m", "benchmarks.worker", str(job_path), str(output_path)]
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL)
        if done.returncode != -signal.SIGALRM:
            done.check_returncode()
        with output_path.open("rb") as output:
            while output.peek(1):
                record = pickle.load(output)
                (result.iterates if "iterate" in record else result.outcomes).append(record)
    return result
