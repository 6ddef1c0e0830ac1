"""Running a notebook's function on each rank of a torchrun job."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from stepwatch.teaching.processes import child_environment

LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}
RANK_SCRIPT = """
import json, os, pathlib, cloudpickle, torch.distributed as dist

folder = pathlib.Path(__file__).parent
function = cloudpickle.loads((folder / "function.pickle").read_bytes())
(folder / f"{os.environ['RANK']}.json").write_text(json.dumps(function()))
if dist.is_initialized():
    # A rank that left early would break the others' last exchange.
    dist.barrier()
    dist.destroy_process_group()
"""


def run_on_ranks(function: Callable[[], object], ranks: int, timeout: float = 300) -> list[Any]:
    """Call `function` on each rank, and return the results, which JSON has to be able to hold.

    `function` joins the process group itself, at the address in the variable INIT_METHOD. The
    ranks meet through files, so no port is open beyond this machine.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "function.pickle").write_bytes(cloudpickle.dumps(function))
        (folder / "rank.py").write_text(RANK_SCRIPT)
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        command += [f"--rdzv-endpoint={folder / 'agents'}", f"--log-dir={folder}"]
        command += [str(folder / "rank.py")]
        log = folder / "log.txt"
        with log.open("wb") as out:
            torchrun = subprocess.Popen(command, env=_environment(folder), stdout=out, stderr=out)
        try:
            problem = None if torchrun.wait(timeout) == 0 else "torchrun failed"
        except subprocess.TimeoutExpired:
            problem = f"The ranks took over {timeout:g} s. If they were not stuck, raise timeout"
        finally:
            torchrun.terminate()  # Killing torchrun would leave its ranks running.
            torchrun.wait()
        if problem:
            raise RuntimeError(f"{problem}. It said:\n{log.read_text(errors='replace')[-6000:]}")
        return [json.loads((folder / f"{rank}.json").read_bytes()) for rank in range(ranks)]


def _environment(folder: Path) -> dict[str, str]:
    variables = child_environment(
        INIT_METHOD=(folder / "ranks").as_uri(),
        OMP_NUM_THREADS="1",
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
    )
    if loopback := LOOPBACK_INTERFACES.get(sys.platform):
        variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return variables
