"""Does a finding's own fix ever gain more than its ceiling?

Each case builds a slow loop, or the same loop after the advice. The slow one is watched, and then
both are timed in turn, over the same samples. The cases run on the CPU, as faults of the host.
"""

import argparse
import contextlib
import gc
import json
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import stepwatch as sw
from stepwatch._core.display import format_estimate, format_ratio, text_table

Loop = Callable[[], object]
STEPS = 20  # in one call of a loop
CASES: dict[str, tuple[str, Callable[[bool], Loop]]] = {}


def case(kind: str) -> Callable[[Callable[[bool], Loop]], None]:
    return lambda build: CASES.update({build.__name__.replace("_", " "): (kind, build)})


class Training:
    def __init__(self, model: nn.Module | None = None, fused: bool = True) -> None:
        self.model = model or nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-5, fused=fused or None)
        self.batch = torch.randn(256, 512)

    def step(self, *inputs: Any) -> Tensor:
        self.optimizer.zero_grad()
        outputs: Tensor = self.model(*inputs or [self.batch])
        outputs.square().mean().backward()
        self.optimizer.step()
        return outputs.detach()

    def with_chore(self, chore: Callable[[], object], every: int) -> Loop:
        def loop() -> None:
            for number in range(STEPS):
                self.step()
                if every and number % every == 0:
                    chore()

        return loop

    def over(self, loader: Any) -> Loop:
        return lambda: [self.step(inputs).shape for (inputs,) in loader]


class Decoding(Dataset[tuple[Tensor]]):
    def __len__(self) -> int:
        return 256 * STEPS

    def __getitem__(self, index: int) -> tuple[Tensor]:
        return (torch.randn(4096).sort().values[::8],)


@case("data")
def slow_samples(fixed: bool) -> Loop:
    loader = DataLoader(Decoding(), 256)
    return Training().over(list(loader) if fixed else loader)


@case("data")
def stacking(fixed: bool) -> Loop:
    data = torch.randn(256 * STEPS, 512)
    training = Training(nn.Linear(512, 32))
    if fixed:
        return lambda: [training.step(data[rows]) for rows in torch.arange(len(data)).split(256)]
    return training.over(DataLoader(TensorDataset(data), 256))


@case("data")
def own_batches(fixed: bool) -> Loop:
    def get_batch() -> Tensor:
        return torch.randn(256, 512).sort().values.sort(0).values

    training, ready = Training(), [get_batch() for _ in range(STEPS)]
    return lambda: [training.step(batch if fixed else get_batch()).shape for batch in ready]


@case("data")
def busy_workers(fixed: bool) -> Loop:
    loader = DataLoader(Decoding(), 256, num_workers=1, persistent_workers=True)
    return Training().over(list(DataLoader(Decoding(), 256)) if fixed else loader)


@case("start-up")
def restarted_workers(fixed: bool) -> Loop:
    data = TensorDataset(torch.randn(64, 512))
    return Training().over(DataLoader(data, 32, num_workers=2, persistent_workers=fixed))


@case("host")
def saving(fixed: bool) -> Loop:
    training, frozen = Training(), {"table": torch.randn(0 if fixed else 50_000, 512)}

    def save() -> None:
        with tempfile.TemporaryDirectory() as folder:
            torch.save(training.model.state_dict() | frozen, Path(folder, "last.pt"))

    return training.with_chore(save, every=STEPS)


@case("host")
def validation(fixed: bool) -> Loop:
    training, held_out = Training(), torch.randn(2 if fixed else 100, 256, 512)

    @torch.no_grad()
    def validate() -> None:
        for batch in held_out:
            training.model(batch)

    return training.with_chore(validate, every=STEPS)


@case("host")
def log_lines(fixed: bool) -> Loop:
    training = Training()

    def log() -> None:
        logging.debug(str(training.batch[:40].tolist()))

    return training.with_chore(log, every=STEPS if fixed else 1)


@case("host")
def a_metric(fixed: bool) -> Loop:
    training = Training()
    return training.with_chore(lambda: training.batch.flatten().sort(), every=0 if fixed else 1)


@case("host")
def a_python_loop(fixed: bool) -> Loop:
    return Training().with_chore(
        lambda: sum(each * each for each in range(10**5)), every=0 if fixed else 1
    )


@case("host")
def a_wait(fixed: bool) -> Loop:
    return Training().with_chore(lambda: time.sleep(0.01), every=0 if fixed else 1)


@case("data")
def decoding_text(fixed: bool) -> Loop:
    def get_batch() -> Tensor:
        return torch.tensor(json.loads(text))

    training, text = Training(), json.dumps(torch.randn(256, 512).round(decimals=1).tolist())
    ready = [get_batch() for _ in range(STEPS)]
    return lambda: [training.step(batch if fixed else get_batch()).shape for batch in ready]


@case("optimizer")
def unfused_adam(fixed: bool) -> Loop:
    training = Training(nn.Linear(2048, 2048), fused=fixed)
    training.batch = torch.randn(8, 2048)
    return training.with_chore(list, every=0)


@case("overhead")
def small_batches(fixed: bool) -> Loop:
    layers = [layer for _ in range(20) for layer in (nn.Linear(16, 16), nn.Tanh())]
    training, data = Training(nn.Sequential(*layers)), torch.randn(160, 16)
    return lambda: [training.step(batch) for batch in data.split(32 if fixed else 4)]


@case("gc")
def collecting(fixed: bool) -> Loop:
    return Training().with_chore(lambda: gc.collect(), every=0 if fixed else 10)


def under(setting: Callable[[], contextlib.AbstractContextManager[Any]], loop: Loop) -> Loop:
    def changed() -> None:
        with setting():
            loop()

    return changed


@case("threads")
def too_many_threads(fixed: bool) -> Loop:
    @contextlib.contextmanager
    def threads() -> Iterator[None]:
        usual = torch.get_num_threads()
        torch.set_num_threads(usual if fixed else 16 * usual)
        try:
            yield
        finally:
            torch.set_num_threads(usual)

    return under(threads, Training().with_chore(list, every=0))


@case("switch")
def anomaly_mode(fixed: bool) -> Loop:
    loop = Training().with_chore(list, every=0)
    return under(lambda: torch.autograd.set_detect_anomaly(not fixed), loop)


class Encoder(nn.TransformerEncoderLayer):
    def forward(self, inputs: Tensor, attention_mask: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(inputs, src_key_padding_mask=attention_mask == 0)


@case("padding")
def fixed_length(fixed: bool) -> Loop:
    training, length = Training(Encoder(64, 4, 256, batch_first=True)), 256 if fixed else 1024
    inputs, mask = torch.randn(2, length, 64), (torch.arange(length) < 256).long().expand(2, -1)
    return lambda: training.step(inputs, mask)


@case("slowdown")
def growing_history(fixed: bool) -> Loop:
    training = Training()

    def loop() -> None:
        history: list[float] = []
        for _ in range(300):
            history += training.step()[0].tolist()
            statistics.median(history[-2000:] if fixed else history)

    return loop


@case("recompile")
def a_changing_name(fixed: bool) -> Loop:
    def scaled(inputs: Tensor, name: str) -> Tensor:
        return inputs * len(name)

    def loop() -> None:
        torch.compiler.reset()
        training, compiled = Training(), torch.compile(scaled, backend="aot_eager")
        for name in "abcdefg":
            for _ in range(3):
                training.step(compiled(training.batch, "a" if fixed else name))

    return loop


def row_of(name: str, seconds: float) -> list[str]:
    kind, build = CASES[name]
    gc.collect()  # or a later case's workers would inherit an earlier one's
    slow, fixed = build(False), build(True)
    with contextlib.redirect_stdout(None), sw.watch(seconds=seconds) as watched:
        while True:
            slow()
            if kind in ("slowdown", "recompile"):  # A second call would begin again.
                break
    found = next((each for each in watched.result.findings if each.kind == kind), None)
    gain = sw.compare({"slow": slow, "fixed": fixed}, seconds=seconds, min_rounds=9)["fixed"]
    measured = format_estimate(gain.speedup, gain.interval, format_ratio)
    if found is None or found.share is None:
        return [name, kind, "", "", measured, "no share" if found else "not found"]
    amdahl = format_ratio(1 / (1 - found.share))
    if found.max_speedup is None:
        return [name, kind, amdahl, "none", measured, ""]
    verdict = "BEATEN" if gain.interval[0] > found.max_speedup else "holds"
    return [name, kind, amdahl, format_ratio(found.max_speedup), measured, verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="to watch each, and to time it")
    options = parser.parse_args()
    rows = [["case", "kind", "Amdahl's law", "ceiling", "the fix gains", ""]]
    rows += [row_of(name, options.seconds) for name in CASES]
    print(text_table(rows))
    raise SystemExit(any(row[-1] == "BEATEN" for row in rows))


if __name__ == "__main__":
    main()
