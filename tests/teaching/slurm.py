"""Run a command beside a one-node Slurm, in a network namespace that has only loopback.

    unshare --net python slurm.py FOLDER COMMAND...

The namespace is needed, since srun listens on every interface whatever the configuration says.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

CONFIGURATION = """
ClusterName=mini
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={0}/munge.sock
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/ctld.pid
SlurmdPidFile={0}/d.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=debug Nodes=localhost Default=YES MaxTime=INFINITE State=UP
"""


def until(test, what):
    deadline = time.monotonic() + 60
    while not test():
        assert time.monotonic() < deadline, f"{what} did not come up"
        time.sleep(0.2)


def output_of(command):
    return subprocess.run(command.split(), capture_output=True, text=True).stdout


@contextlib.contextmanager
def daemon(folder, command):
    with (folder / f"{command.split()[0]}.log").open("w") as log:
        process = subprocess.Popen(command.split(), stdout=log, stderr=log)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()


def main(folder, command):
    assert len(output_of("ip -o link show up").splitlines()) == 0, "this needs a fresh namespace"
    # Without a second address, Slurm's name lookups fail.
    for change in ("link set lo up", "addr add 127.0.0.2/8 dev lo"):
        subprocess.run(["ip", *change.split()], check=True)
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(1024))
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
    munged = " ".join(f"--{flag}={folder}/munge.{end}" for flag, end in files.items())
    with daemon(folder, f"munged --foreground --force {munged}"):
        until((folder / "munge.sock").exists, "munge")
        with daemon(folder, "slurmctld -D"), daemon(folder, "slurmd -D -N localhost"):
            until(lambda: output_of("sinfo -h -o %T").strip() == "idle", "the node")
            try:
                return subprocess.run(command, timeout=240).returncode
            finally:
                output_of("scancel --user=root")
                until(lambda: not output_of("squeue -h"), "an empty queue")


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
