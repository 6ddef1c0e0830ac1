"""Does `diagnose` name the bottleneck that was planted in a loop?"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import stepwatch as sw
from stepwatch.inspecting.verdict import in_words
from stepwatch.teaching import photos
from stepwatch.teaching.models import mlp

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
Step = Callable[[Any], object]
Loop = tuple[Step, Iterable[Any]]


def stepper(model: nn.Module, after: Callable[[Tensor], object] = lambda loss: None) -> Step:
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters(), lr=1e-5)

    def step(batch: Any) -> None:
        inputs, labels = batch.values() if isinstance(batch, dict) else batch
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE))
        loss.backward()
        optimizer.step()
        after(loss)

    return step


def ready(*shape: int) -> list[tuple[Tensor, Tensor]]:
    labels = torch.randint(10, shape[:1], device=DEVICE)
    return [(torch.randn(shape, device=DEVICE), labels) for _ in range(3)]


def slowly(batches: list[tuple[Tensor, Tensor]], seconds: float) -> Iterator[dict[str, Tensor]]:
    while True:
        time.sleep(seconds)
        yield {"inputs": batches[0][0], "labels": batches[0][1]}


def one_hot(rows: list[int]) -> tuple[Tensor, Tensor]:
    texts = torch.zeros(len(rows), 256, 8)
    for text in texts:
        for place in range(256):
            text[place, place % 8] = 1
    return texts.flatten(1), torch.tensor(rows) % 10


def transformer(width: int, layers: int, length: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(width * length, 10))


def convnet(channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (3, channels, channels):
        layers += [nn.Conv2d(inputs, channels, 3), nn.BatchNorm2d(channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


class Unrolled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(8, 10)

    def forward(self, sequences: Tensor) -> Any:
        state = None
        for inputs in sequences.unbind(1):
            state = self.cell(inputs, state)
        return state


class RowByRow(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return torch.stack([nn.Sequential.forward(self, row) for row in input])


def log_slowly(loss: Tensor) -> None:
    json.dumps([{"step": number, "loss": 0.5} for number in range(30_000)])


def taking_turns() -> Loop:
    """The host works for about as long as the GPU does, and a read keeps them from overlapping."""
    plain, batches = stepper(model := mlp(4096, 4096, 4096, 10)), ready(16_384, 4096)
    seconds = sw.measure(partial(plain, batches[0]), seconds=0.5).median

    def read_and_log(loss: Tensor) -> None:
        loss.item()
        time.sleep(0.8 * seconds)

    return stepper(model, read_and_log), batches


def loops() -> dict[tuple[str, str], Callable[[], Loop]]:
    jpegs, big = photos.on_disk()[0], 16 if ON_GPU else 1
    wide = partial(mlp, 1024, 2048, 2048, 10)
    found: dict[tuple[str, str], Callable[[], Loop]] = {
        ("data", "JPEGs, convnet"): lambda: (stepper(photos.classifier()), DataLoader(jpegs, 32)),
        ("data", "JPEGs, one worker"): lambda: (
            stepper(photos.classifier()),
            DataLoader(jpegs, 32, num_workers=1),
        ),
        ("data", "slow storage, transformer"): lambda: (
            stepper(transformer(64, 2, 32)),
            slowly(ready(16, 32, 64), 0.06),
        ),
        ("data", "one-hot in Python"): lambda: (
            stepper(mlp(2048, 64, 10)),
            DataLoader(range(10**4), 16, collate_fn=one_hot),  # type: ignore[arg-type]
        ),
        ("data", "workers restart every 2 batches"): lambda: (
            stepper(mlp(32, 32, 10)),
            DataLoader([(torch.randn(32), 0)] * 16, 8, num_workers=2),  # type: ignore[arg-type]
        ),
        ("overhead", "tiny MLP"): lambda: (stepper(mlp(*[16] * 8, 10)), ready(4, 16)),
        ("overhead", "tiny transformer"): lambda: (stepper(transformer(16, 4, 4)), ready(2, 4, 16)),
        ("overhead", "unrolled GRU"): lambda: (stepper(Unrolled()), ready(8, 40, 8)),
        ("overhead", "row by row"): lambda: (stepper(RowByRow(*mlp(32, 32, 10))), ready(64, 32)),
        ("overhead", "anomaly mode"): lambda: (stepper(mlp(*[64] * 8, 10)), ready(64, 64)),
        ("overhead", "slow logging"): lambda: (
            stepper(mlp(256, 256, 10), log_slowly),
            ready(64, 256),
        ),
        ("compute", "wide MLP"): lambda: (stepper(wide()), ready(256 * big * big, 1024)),
        ("compute", "transformer"): lambda: (
            stepper(transformer(256, 2, 128)),
            ready(8 * big * (4 if ON_GPU else 1), 128, 256),
        ),
        ("compute", "convnet"): lambda: (
            stepper(convnet(32 * (4 if ON_GPU else 1))),
            ready(32 * big, 3, 48, 48),
        ),
        ("compute", "wide MLP that reads its loss"): lambda: (
            stepper(wide(), Tensor.item),
            ready(256 * big * big, 1024),
        ),
        ("compute", "wide MLP, a loader of 3 ms"): lambda: (
            stepper(wide()),
            slowly(ready(256 * big * big, 1024), 0.003),
        ),
    }
    return found | ({("sync", "host and GPU take turns"): taking_turns} if ON_GPU else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3, help="for each loop")
    parser.add_argument("--seconds", type=float, default=10, help="for each diagnosis")
    options = parser.parse_args()
    outcomes: Counter[str] = Counter()
    longest = 0.0
    for (planted, name), make in loops().items():
        for _ in range(options.trials):
            step, loader = make()
            start = time.perf_counter()
            with sw.set_debug(anomaly=name == "anomaly mode"):
                found = sw.diagnose(step, loader, seconds=options.seconds)
            longest = max(longest, time.perf_counter() - start)
            outcome = {planted: "right", "unclear": "unclear"}.get(found.bottleneck, "WRONG")
            outcomes[outcome] += 1
            print(f"{outcome:8}{planted:9}{name:32}{in_words(found.shares)}", flush=True)
    print(f"\n{dict(outcomes)} of {outcomes.total()} (target: 90% right, and none wrong)")
    print(f"The longest took {longest:.1f} s of a budget of {options.seconds:g} s.")


if __name__ == "__main__":
    main()
