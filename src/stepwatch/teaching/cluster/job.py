"""A job's supervisor, which starts the training in a child process, and records how that ended.

Hydra gives a sweep up at its first failed job. With the training in a child, an error, a crash or
a hang is only a result.
"""

import math
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import submitit
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from stepwatch.teaching.cluster import results
from stepwatch.teaching.processes import kill_with_descendants

# The local launcher hides every GPU from a job, so this variable carries the user's own choice.
GPUS_VARIABLE, ALL_GPUS = "STEPWATCH_VISIBLE_GPUS", "all"
EARLY_SIGNAL_SECONDS = 200  # Slurm signals a job two or three minutes before its limit.


def run(config: DictConfig) -> None:
    """Supervise one task. Hydra calls this once for each task of each job."""
    hydra, environment = HydraConfig.get(), dict(os.environ)
    task, tasks, launcher = 0, 1, "basic"
    if "SUBMITIT_EXECUTOR" in environment:
        job = submitit.JobEnvironment()
        task, tasks, launcher = job.global_rank, job.num_tasks, job.name()
    if launcher == "local" and GPUS_VARIABLE in environment:
        environment["CUDA_VISIBLE_DEVICES"] = environment[GPUS_VARIABLE]
        if environment[GPUS_VARIABLE] == ALL_GPUS:
            del environment["CUDA_VISIBLE_DEVICES"]
    path = Path(hydra.runtime.output_dir, f"result-{task}.json")
    started = time.time()
    results.update(
        path,
        experiment=hydra.job.name,
        settings=OmegaConf.to_container(config, resolve=True),
        launcher=launcher,
        gres=hydra.launcher.get("gres"),
        task=task,
        tasks=tasks,
        started=started,
        status="unfinished",
        reason="It is still running, or was killed.",
    )
    log = path.with_name(f"log-{task}.txt")
    command = [sys.executable, "-m", "stepwatch.teaching.cluster.task", str(path)]
    with log.open("wb") as output:
        child = psutil.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        if code := child.wait(config.timeout):
            # A traceback ends with its cause. After a signal, the last line could be anything.
            lines = log.read_text(errors="replace").splitlines()
            reason = lines[-1] if lines and code > 0 else f"It ended with status {code}."
            results.update(path, status="failed", reason=reason)
        elif results.read(path)["status"] == "unfinished":  # Lightning takes SIGTERM quietly.
            results.update(path, status="stopped", reason="It was told to end, as by scancel.")
    except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
        kill_with_descendants(child)
        results.update(path, status="timed out", reason=f"It ran for over {config.timeout} s.")
    except BaseException as error:  # the scheduler's own limit, a pre-emption or Ctrl-C
        kill_with_descendants(child)
        # submitit's message calls any signal a time-out if the limit is short.
        limit = 60 * hydra.launcher.get("timeout_min", math.inf) - EARLY_SIGNAL_SECONDS
        status = "timed out" if time.time() - started > limit else "stopped"
        results.update(path, status=status, reason=str(error) or "It was interrupted.")
        raise
    finally:
        results.update(path, ended=time.time())


class Summary(Callback):
    """Prints each job's outcome from the launching process, since a job's output goes to a log."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        found = results.gather(config.hydra.sweep.dir)
        print(found)
        if (found.to_frame()["status"] != "ok").any():
            sys.exit("Some jobs did not finish. The others' results are saved.")
