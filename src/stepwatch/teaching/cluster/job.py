"""What the launcher runs: it starts the training in a child, and records how that ended.

Hydra gives a sweep up at its first failed job. With the training in a child, an error, a crash or
a hang is only a result.
"""

import contextlib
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

OUR_GPUS, ALL = "STEPWATCH_VISIBLE_GPUS", "all"
WARNING_SECONDS = 200  # Slurm signals a job two or three minutes before its limit.


def run(config: DictConfig) -> None:
    hydra, environment = HydraConfig.get(), dict(os.environ)
    task, tasks, launcher = 0, 1, "basic"
    if "SUBMITIT_EXECUTOR" in environment:
        place = submitit.JobEnvironment()
        task, tasks, launcher = place.global_rank, place.num_tasks, place.name()
    if launcher == "local" and (gpus := environment.get(OUR_GPUS)) is not None:
        environment["CUDA_VISIBLE_DEVICES"] = gpus  # The local launcher hides them all.
        if gpus == ALL:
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
    command = [sys.executable, "-m", "stepwatch.teaching.cluster.training", str(path)]
    with log.open("wb") as output:
        child = psutil.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        if status := child.wait(config.timeout):
            last = [
                f"It ended with status {status}.",
                *log.read_text(errors="replace").splitlines(),
            ]
            results.update(path, status="failed", reason=last[0 if status < 0 else -1])
        elif results.read(path)["status"] == "unfinished":  # Lightning takes SIGTERM quietly.
            results.update(path, status="stopped", reason="It was told to end, as by scancel.")
    except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
        _stop(child)
        results.update(path, status="timed out", reason=f"It ran for over {config.timeout} s.")
    except BaseException as error:  # the scheduler's own limit, a pre-emption or Ctrl-C
        _stop(child)
        # submitit's message calls any signal a time-out if the limit is short.
        limit = 60 * hydra.launcher.get("timeout_min", math.inf) - WARNING_SECONDS
        status = "timed out" if time.time() - started > limit else "stopped"
        results.update(path, status=status, reason=str(error) or "It was interrupted.")
        raise
    finally:
        results.update(path, ended=time.time())


class Summary(Callback):
    """A job's prints go to its log, so the launching process says how they all went."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        found = results.gather(config.hydra.sweep.dir)
        print(found)
        if (found.to_frame()["status"] != "ok").any():
            sys.exit("Some jobs did not finish. The others' results are saved.")


def _stop(child: psutil.Popen) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [child, *child.children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=5)
