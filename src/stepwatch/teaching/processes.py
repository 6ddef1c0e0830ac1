"""Starting and ending the child processes of an experiment."""

import contextlib
import os
import sys

import psutil


def child_environment(**variables: str) -> dict[str, str]:
    """Return an environment in which a new Python imports the same packages as this one."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables


def kill_with_descendants(parent: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [parent, *parent.children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=5)
