"""Does `stepwatch run` name the cause that was planted in a script, and what does watching cost?

Each script in scripts/ begins with the kind of its cause, and marks the guilty line "# planted".
With --traceml, that tool runs on the same scripts, as they are and with its instrumentation.
"""

import argparse
import ast
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import stepwatch as sw
from stepwatch._core.display import format_estimate, format_ratio, format_seconds
from stepwatch.measuring.statistics import ratio_of
from stepwatch.profiler.collect.watcher import Watcher

SCRIPTS = Path(__file__).with_name("scripts")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
STEP_SECONDS, STEPS = 0.01, 200
# TraceML's verdicts that count as right for each of our kinds. It has none for the other kinds.
THEIR_WORDS = {
    "data": "INPUT_BOUND",
    "start-up": "INPUT_BOUND",
    "host": "RESIDUAL_HEAVY",
    "gc": "RESIDUAL_HEAVY",
    "slowdown": "RESIDUAL_HEAVY",
    "communication": "RESIDUAL_HEAVY",
    "straggler": "STRAGGLER",
    "memory-growth": "CREEP",
}
NO_ALARM = ("COMPUTE_BOUND", "BALANCED", "NO_CLEAR")


def kind_of(script: Path) -> str:
    return script.read_text().partition(":")[0].strip('"')


def planted_line(script: Path) -> int | None:
    lines = script.read_text().splitlines()
    return next((at for at, line in enumerate(lines, 1) if line.endswith("# planted")), None)


def ours(script: Path, folder: Path) -> tuple[str, list[str]]:
    """What led, and which of the outcomes that counts as."""
    launcher, variables = [sys.executable], {"INIT_METHOD": (folder / "ranks").as_uri()}
    if script.name.startswith("ranks"):
        launcher += ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command = [*launcher, "-m", "stepwatch", "run", "--json", "run.json", str(script)]
    subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, check=True)
    saved = [str(path) for path in folder.glob("run*.json")]
    command = [sys.executable, "-m", "stepwatch", "report", "--json", "job.json", *saved]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    first = [*json.loads((folder / "job.json").read_bytes())["findings"], {"kind": "unclear"}][0]
    place = first.get("filename"), first.get("lineno")
    outcomes = ["cause"] * (first["kind"] == kind_of(script))
    outcomes += ["line"] * (bool(outcomes) and place == (str(script), planted_line(script)))
    return f"{first['kind']}, line {place[1]}", outcomes


def instrumented(source: str) -> str:
    """As TraceML asks of a plain loop: init(), and trace_step around the body of the loop."""
    tree = ast.parse(source)
    loops = [it for it in ast.walk(tree) if isinstance(it, ast.For)]
    if not (loops := [loop for loop in loops if ".backward()" in ast.unparse(loop)]):
        return source  # It instruments Lightning and the Trainer by itself.
    [block] = ast.parse("with traceml.trace_step(model): pass").body
    assert isinstance(block, ast.With)
    block.body, loops[-1].body = loops[-1].body, [block]
    tree.body[1:1] = ast.parse("import traceml_ai as traceml\ntraceml.init(mode='auto')").body
    return ast.unparse(tree)


def theirs(traceml: str, script: Path, source: str, folder: Path) -> tuple[str, list[str]]:
    (folder / script.name).write_text(source)
    ranks = ["--nproc-per-node=2"] * script.name.startswith("ranks")
    command = [traceml, "run", script.name, "--run-name=run", "--master-addr=127.0.0.1", *ranks]
    subprocess.run(command, cwd=folder, capture_output=True, timeout=600)
    if not (saved := folder / "logs/run/final_summary.json").exists():
        return "no report", []
    summary = json.loads(saved.read_bytes())
    verdict, kind = summary["primary_diagnosis"]["kind"], kind_of(script)
    if kind == "compute":
        return verdict, ["cause"] * verdict.startswith(NO_ALARM)
    # It reports memory beside its verdict, so that counts too.
    said = json.dumps([it.get("diagnosis") for it in summary.values() if isinstance(it, dict)])
    return verdict, ["cause"] * (
        THEIR_WORDS.get(kind, "?") in verdict + said * (kind == "memory-growth")
    )


@contextlib.contextmanager
def new_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        for parts in SCRIPTS.glob("*parts.py"):
            shutil.copy(parts, name)
        yield Path(name)


def find_causes(pattern: str, traceml: str | None) -> None:
    scripts = [it for it in sorted(SCRIPTS.glob(pattern)) if not it.stem.endswith("parts")]
    scripts = [it for it in scripts if DEVICE.type == "cuda" or not it.stem.startswith("gpu")]
    totals: dict[str, Counter[str]] = {}
    for script in scripts:
        with new_folder() as folder:
            results = {"stepwatch": ours(script, folder)}
        if traceml:
            source = script.read_text()
            with new_folder() as folder:
                results["TraceML, as it is"] = same = theirs(traceml, script, source, folder)
            with new_folder() as folder:
                if (changed := instrumented(source)) != source:
                    same = theirs(traceml, script, changed, folder)
            results["TraceML, instrumented"] = same
        group = "healthy" if kind_of(script) == "compute" else "planted"
        for tool, (_, outcomes) in results.items():
            totals.setdefault(tool, Counter()).update(f"{group} {each}" for each in outcomes)
        cells = [f"{said} ({' and '.join(right) or 'WRONG'})" for said, right in results.values()]
        print(f"{script.stem:24}{kind_of(script):15}{' | '.join(cells)}", flush=True)
    healthy = sum(kind_of(script) == "compute" for script in scripts)
    lines = sum(planted_line(script) is not None for script in scripts)
    for tool, total in totals.items():
        print(
            f"{tool}: the cause leads in {total['planted cause']} of {len(scripts) - healthy}, "
            f"with the line in {total['planted line']} of {lines}. "
            f"{total['healthy cause']} of {healthy} healthy runs are called so."
        )


@contextlib.contextmanager
def watched() -> Iterator[None]:
    (watcher := Watcher("", profile=False)).start(sys._getframe(2))
    try:
        yield
    finally:
        watcher.stop()


def cost_of(name: str, model: nn.Module, inputs: torch.Tensor, rounds: int) -> None:
    """A run's first seconds cost the most, since the watcher then looks around most often."""
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 0)
    inputs = inputs.to(DEVICE)

    def train(passes: int, steps: int) -> None:
        for _ in range(steps):
            for _ in range(passes):
                model(inputs).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    passes = max(1, round(STEP_SECONDS / sw.measure(lambda: train(4, 1)).median * 4))
    variants = dict.fromkeys(["plain", "watched"], lambda: train(passes, STEPS))
    result = sw.compare(variants, contexts={"watched": watched}, min_rounds=rounds)
    cost = ratio_of(result["watched"].samples, result["plain"].samples)
    step, said = (
        result["plain"].median / STEPS,
        format_estimate(cost.value, cost.interval, format_ratio),
    )
    print(f"{name}, {format_seconds(step)} a step: {said} (target: at most 1.02)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", default="*.py", help="a pattern for the scripts' names")
    parser.add_argument("--traceml", help="the traceml command, in an environment of its own")
    parser.add_argument("--rounds", type=int, default=30, help="for the cost; 0 leaves it out")
    options = parser.parse_args()
    find_causes(options.scripts, options.traceml)
    if options.rounds:
        wide = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)))
        cost_of("Large operators", wide, torch.randn(128, 512), options.rounds)
        deep = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 4)
        cost_of("Small operators", deep, torch.randn(2, 4, 16), options.rounds)


if __name__ == "__main__":
    main()
