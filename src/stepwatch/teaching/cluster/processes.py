"""Ending a job together with its loader's workers."""

import contextlib

import psutil


def kill_with_descendants(parent: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [parent, *parent.children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=5)
