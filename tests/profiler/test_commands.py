"""`stepwatch run`, `report` and `compare`, in processes of their own."""

import json
import os
import shlex
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from stepwatch.cli import main
from stepwatch.trials.commands import Command

RUN = [sys.executable, "-m", "stepwatch", "run"]
TRAIN = """
import os, random, sys, time
loaded = [name for name in ("torch", "numpy") if name in sys.modules]
random.seed(0)
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())

def step(batch=None):
    model(torch.randn(4) if batch is None else batch).sum().backward()
    optimizer.step()
"""
SAME = """
class Rows:
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return torch.randn(4)

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn")
    for batch in loader:
        step(batch)
    print(sys.argv, __file__, __spec__ and __spec__.name, sys.path[0], loaded, sys.stdout.errors)
    print(sys.modules["__main__"].Rows, input(), model.weight, random.random(), torch.rand(1))
    os.chdir("/")
    sys.exit(3)
"""


def start(folder, source, *options):
    (folder / "train.py").write_text(TRAIN + source)
    command = [*RUN, "--json", "run.json", *options, "train.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


def saved(folder):
    return json.loads((folder / "run.json").read_text())


@pytest.mark.parametrize("script", [["my train.py"], ["-m", "my train"]], ids=["file", "module"])
def test_the_script_sees_and_does_the_same(tmp_path, script):
    (tmp_path / "my train.py").write_text(TRAIN + SAME, "utf-8-sig", newline="\r\n")
    script = [*script, "--steps", "1", "--s", "--", "-m", "$(two words)"]
    plain, watched = (
        subprocess.run(
            [*command, *script], cwd=tmp_path, input="typed", capture_output=True, text=True
        )
        for command in ([sys.executable], [*RUN, "--json", "run.json"])
    )
    assert (watched.returncode, watched.stdout) == (3, plain.stdout)
    assert watched.stderr.startswith(plain.stderr)
    assert saved(tmp_path)["steps"] == 4


def test_an_exception_keeps_its_own_traceback(tmp_path):
    process = start(tmp_path, "step()\nstep()\nraise ValueError('mine')")
    error, _, report = process.communicate()[1].partition("ValueError: mine")
    assert (process.returncode, error.count("File "), "stepwatch" in error) == (1, 1, False)
    assert "train.py: 2 steps" in report


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_a_report_and_ends_the_process_as_it_would(tmp_path, number):
    source = "import signal\nsignal.signal(2, signal.default_int_handler)\nstep()\nstep()\n"
    process = start(tmp_path, f"{source}os.kill(os.getpid(), {int(number)})\ntime.sleep(600)")
    plain = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True)
    assert "train.py: 2 steps" in process.communicate()[1]
    assert (process.returncode, saved(tmp_path)["steps"]) == (plain.returncode, 2)


# A call that no signal interrupts, like a collective whose peer is gone.
HANG = """
import ctypes, multiprocessing, signal, threading

def hang(ready):
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    threading.Timer(0.5, ready).start()
    libc.pthread_mutex_lock(mutex)

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)

step()
step()
"""
STUCK_REPORT = """
from stepwatch.profiler import termination, watcher
termination.DEADLINE = 0.1
watcher.Watcher.stop = lambda self: hang(lambda: None)
terminate()
time.sleep(600)
"""
CHILDREN = """
forks = multiprocessing.get_context("fork")
for waits in [True] + [False] * 10:
    ready = forks.Event()
    child = forks.Process(target=hang, args=[ready.set])
    child.start()
    waits and ready.wait()
    child.terminate()
    child.join(10)
    print(child.exitcode)
    child.kill()
time.sleep(1)
"""
OWN_HANDLER = """
earlier = signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, earlier))
time.sleep(1.5)
terminate()
time.sleep(1.5)
print("wound down")
"""


def ending_of(folder, source):
    with start(folder, HANG + source) as process:
        try:
            output, report = process.communicate(timeout=90)
        finally:
            process.kill()
    return process.returncode, output, report


@pytest.mark.skipif(sys.platform != "linux", reason="hangs in a call of Linux's C library")
class TestSigterm:
    def test_it_ends_a_script_that_hangs_inside_a_call(self, tmp_path):
        status, _, report = ending_of(tmp_path, "hang(terminate)")
        assert (status, saved(tmp_path)["steps"]) == (-signal.SIGTERM, 2)
        assert report.count("SIGTERM ended the run") == 1

    def test_it_ends_the_script_even_if_the_report_hangs(self, tmp_path):
        assert ending_of(tmp_path, STUCK_REPORT)[0] == -signal.SIGTERM

    def test_it_ends_a_forked_child_and_not_its_parent(self, tmp_path):
        status, output, report = ending_of(tmp_path, CHILDREN)
        assert (status, output.split(), "SIGTERM" in report) == (0, ["-15"] * 11, False)

    def test_a_scripts_own_handler_decides(self, tmp_path):
        assert ending_of(tmp_path, OWN_HANDLER)[:2] == (0, "wound down\n")


def test_steps_end_it_early_and_the_report_can_be_printed_again(tmp_path, capsys, monkeypatch):
    source = "try:\n  while True:\n    step()\n    time.sleep(0.2)\nfinally:\n  print('closed')"
    process = start(tmp_path, source, "--steps", "4", "--html", "run.html")
    output, report = process.communicate()
    assert (process.returncode, output) == (0, "closed\n")
    assert "stopped early, after step 4" in report
    assert "time.sleep(0.2)" in (tmp_path / "run.html").read_text()
    assert "random.seed" not in (tmp_path / "run.json").read_text()
    monkeypatch.chdir(tmp_path)
    assert main(["report", "run.json"]) == 0
    assert capsys.readouterr().out.strip() == report.strip()
    assert main(["report", "run.json", "run.json"]) == 1
    assert "not the ranks of one job" in capsys.readouterr().err


def test_a_script_with_no_step(tmp_path):
    (tmp_path / "hello.py").write_text("import sys\nprint('hello')\nsys.stderr.close()")
    done = subprocess.run([*RUN, "--html=r.html", "hello.py"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout.strip()) == (0, b"hello")
    assert b"No optimizer step was seen" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run", "Name the script"),
        ("run gone.py", "no script gone.py"),
        ("run python train.py", "no script python"),
        ("run -m gone", "no module gone"),
        ("run --steps 0 train.py", "--steps must be a whole number, 1 or more"),
        ("run --seconds nan train.py", "--seconds must be positive"),
        ("run --json gone/run.json train.py", "folder that exists"),
        ("run --html train.py train.py", "would replace train.py"),
        ("report train.py", "is not JSON"),
        ("compare train.py 'make train'", "not a command that can be watched"),
        ("compare train.py 'train.py | tee log'", "not a command that can be watched"),
        ("compare train.py train.py --rounds 2", "6 or more"),
        ("compare train.py train.py", "no data"),
    ],
)
def test_bad_requests_are_explained(tmp_path, monkeypatch, capsys, arguments, words):
    (tmp_path / "train.py").write_text("raise SystemExit('no data')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert main(shlex.split(arguments)) == 1
    assert words in capsys.readouterr().err
    assert (tmp_path / "train.py").read_text().startswith("raise")


def test_a_command_for_another_checkout(tmp_path):
    (tmp_path / "old one").mkdir()
    checks = "assert (os.environ['SIZE'], sys.argv[1:]) == ('4', ['$HOME; a'])\nwhile True: step()"
    (tmp_path / "old one/train.py").write_text(TRAIN + checks)
    text = f"cd '{tmp_path}/old one' && SIZE=4 {sys.executable} -u train.py '$HOME; a'"
    assert Command(text).run(["--steps", "3"]).steps == 3


@pytest.mark.parametrize(
    ("seconds", "verdict", "status"),
    [
        ([2] * 6, "slower", 1),
        ([0.5] * 6, "faster", 0),
        ([1] * 6, "same", 0),
        ([0.5, 2] * 3, "inconclusive", 0),
    ],
)
def test_compare_takes_turns_and_sets_the_exit_status(
    monkeypatch, capsys, seconds, verdict, status
):
    order, times = [], {"a.py": iter([1] * 12), "b.py": iter(seconds * 2)}

    def run(command, options):
        order.append(command.text)
        return SimpleNamespace(steps=9, step_seconds=next(times[command.text]), startup_seconds=50)

    monkeypatch.setattr(Command, "run", run)
    assert main(["compare", "a.py", "b.py", "--fail-if-slower"]) == status
    assert verdict in capsys.readouterr().out
    assert [sorted(order[at : at + 2]) for at in range(0, 12, 2)] == [["a.py", "b.py"]] * 6
    assert main(["compare", "a.py", "b.py"]) == 0


RANKS = """
import torch.distributed as dist
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", sys.argv[1], rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(model)
while True:
    step()
    time.sleep(0.1 * rank)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_under_torchrun_the_ranks_stop_together_and_the_straggler_is_named(tmp_path, capsys):
    (tmp_path / "train.py").write_text(TRAIN + RANKS)
    # The ranks meet through files, so nothing listens beyond loopback.
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    command += [
        f"--rdzv-endpoint={tmp_path / 'agents'}",
        *RUN[1:],
        "--seconds=1",
        "--json=run.json",
    ]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    done = subprocess.run(
        [*command, "train.py", (tmp_path / "ranks").as_uri()],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("1. straggler") == 1
    assert main(["report", *(str(tmp_path / f"run.rank{rank}.json") for rank in (0, 1))]) == 0
    assert "time.sleep(0.1 * rank)\n   Rank 1 needs" in capsys.readouterr().out
