import itertools
import json
import struct
import subprocess
import sys
import threading
from types import SimpleNamespace

import lightning
import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, TensorDataset

import stepwatch.lightning
from book._tools.checkout import ROOT
from stepwatch.inspecting import monitor, throughput
from stepwatch.lightning import ThroughputLogger
from tests.simulated import SimulatedDevice

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def simulate(patch):
    """A device whose clock and waits are the only ones that the callback sees."""
    fake = SimulatedDevice()
    fake.waits = []
    for module in (throughput, stepwatch.lightning):
        patch(module, "time", SimpleNamespace(perf_counter=fake.clock))
    patch(throughput, "wait_for", lambda devices: fake.waits.append(fake.synchronize()))
    return fake


@pytest.fixture
def fake(monkeypatch):
    return simulate(monkeypatch.setattr)


class Rows:
    def __init__(self, fake, size=28, seconds=0.0):
        self.fake, self.size, self.seconds = fake, size, seconds

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.fake.spend(self.seconds)
        return {"x": torch.ones(2)}


class Model(lightning.LightningModule):
    """A batch queues a quarter of a second of work, and a validation batch a hundred."""

    def __init__(self, fake, first=0.25):
        super().__init__()
        self.layer, self.fake, self.next = torch.nn.Linear(2, 1), fake, first

    def training_step(self, batch):
        self.fake.launch(self.next)
        self.next = 0.25
        return self.layer(batch.pop("x")).sum()

    def validation_step(self, batch):
        self.fake.launch(100)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(callback, model, rows, validate=False, resume=None, also=(), **options):
    options = {"logger": False, "accelerator": "cpu", "devices": 1, **QUIET, **options}
    options.setdefault("plugins", [LightningEnvironment()])
    trainer = lightning.Trainer(callbacks=[callback, *also], **options)
    validation = DataLoader(Rows(model.fake, 8), 8) if validate else None
    trainer.fit(model, DataLoader(rows, 8), validation, ckpt_path=resume)
    return trainer


def column(callback, name):
    return [window[name] for window in callback.history]


def test_accumulation_a_short_batch_warm_up_and_validation_leave_the_rate_right(fake, tmp_path):
    callback, logger = ThroughputLogger(window=4, warmup=4), CSVLogger(tmp_path)
    options = {"accumulate_grad_batches": 4, "val_check_interval": 2, "logger": logger}
    fit(callback, Model(fake, first=60), Rows(fake), validate=True, max_epochs=3, **options)
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    assert logged["throughput/samples_per_second"].tolist() == [28, 28]
    assert logged["throughput/total_samples"].tolist() == [56, 84]
    assert logged["step"].tolist() == [1, 2]
    assert "throughput/gpu_utilisation" not in logged


def test_a_checkpoint_between_epochs_shows_in_the_overall_rate(fake):
    class Saving(lightning.Callback):
        def on_train_epoch_end(self, *_):
            fake.spend(4)

    callback = ThroughputLogger(window=6, warmup=0)
    fit(callback, Model(fake), Rows(fake, 32), also=[Saving()], max_epochs=4)
    assert column(callback, "samples_per_second") == [32] * 3
    assert column(callback, "paused_seconds") == [4, 4, 8]
    assert callback.history[-1]["overall_samples_per_second"] == 32 / (1 + 4)


def test_it_waits_for_each_window_and_not_for_each_batch(fake):
    callback = ThroughputLogger(window=50, warmup=0)
    fit(callback, Model(fake), Rows(fake, 8 * 220), max_epochs=1)
    assert column(callback, "seconds") == [12.5] * 4 + [5]
    assert len(fake.waits) == 4 + 4  # and at the start, the epoch's end and the close


def test_only_the_fetch_counts_as_waiting(fake):
    class Chore(lightning.Callback):
        def on_train_batch_end(self, *_):
            fake.spend(2)

    callback = ThroughputLogger(window=2, warmup=2)
    trainer = fit(callback, Model(fake), Rows(fake, 48, 0.75), also=[Chore()], max_epochs=1)
    assert column(callback, "waiting_share")[0] == pytest.approx(2 * 6 / (2 * (6 + 2) + 0.25))
    assert not {"start", "stop"} & vars(trainer.profiler).keys()


def test_starting_the_loader_is_waiting_and_starting_validation_is_not_training(fake):
    class SlowStart(DataLoader):
        def __iter__(self):
            fake.spend(1)
            return super().__iter__()

    class Saves(lightning.Callback):
        def on_validation_end(self, *_):
            fake.spend(50)

    callback = ThroughputLogger(window=4, warmup=4)
    options = {"max_epochs": 3, "val_check_interval": 2, "accelerator": "cpu", "logger": False}
    trainer = lightning.Trainer(
        callbacks=[callback, Saves()], plugins=[LightningEnvironment()], **options, **QUIET
    )
    trainer.fit(Model(fake), SlowStart(Rows(fake), 8), SlowStart(Rows(fake, 8), 8))
    assert column(callback, "samples_per_second") == [14, 14]
    assert column(callback, "waiting_share") == [0.5, 0.5]
    assert "run" not in vars(trainer.fit_loop.epoch_loop.val_loop)


def test_utilisation_leaves_out_the_warm_up_and_validation(fake, monkeypatch):
    # The process is busy only in the quarter-second steps.
    model, callback = Model(fake, first=60), ThroughputLogger(warmup=1)
    monkeypatch.setattr(monitor, "time", SimpleNamespace(perf_counter=fake.clock))
    monkeypatch.setattr(stepwatch.lightning, "MONITOR_SECONDS", 600)
    monkeypatch.setattr(monitor.ResourceMonitor, "_cpu_seconds", lambda _: 0.25 * model.global_step)
    fit(callback, model, Rows(fake), validate=True, max_epochs=2)
    assert column(callback, "cpu_cores") == [1]


def test_a_resumed_run_carries_its_total_on_and_not_into_its_rate(fake, tmp_path):
    trainer = fit(ThroughputLogger(warmup=1), Model(fake), Rows(fake), max_epochs=10)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    fake.spend(10**6)
    callback = ThroughputLogger(warmup=4)
    fit(callback, Model(fake, first=60), Rows(fake), resume=tmp_path / "a.ckpt", max_epochs=12)
    assert column(callback, "samples_per_second") == [28]
    assert callback.state_dict() == {"format": 1, "total_samples": 12 * 28}


def test_an_error_leaves_no_thread_and_an_odd_batch_is_explained(fake):
    callback, before = ThroughputLogger(samples=lambda batch: None), threading.active_count()
    with pytest.raises(TypeError, match="samples=len"):
        fit(callback, Model(fake), Rows(fake), max_epochs=1)
    assert threading.active_count() == before


@pytest.mark.cuda
def test_on_a_gpu_it_logs_utilisation_and_memory():
    pytest.importorskip("pynvml")
    callback, fake = ThroughputLogger(warmup=1), SimulatedDevice()
    fit(callback, Model(fake), Rows(fake), max_epochs=2, accelerator="cuda")
    [window] = callback.history
    assert window["total_samples"] == 56
    assert 0 <= window["gpu_utilisation"] <= 1 < 100 * window["gpu_memory_gib"]


def one_of_two_ranks(rank, folder):
    """Rank 1 has a slow loader. Lightning uses a process group that exists already."""
    place = {"rank": rank, "world_size": 2}
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", **place)
    fake, callback = simulate(setattr), ThroughputLogger(window=4, warmup=0)
    logger = CSVLogger(folder, version=0)
    options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False, "logger": logger}
    fit(callback, Model(fake), Rows(fake, 28 + 4 * rank, rank * 15 / 128), max_epochs=1, **options)
    print(json.dumps(callback.history))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ranks_add_their_samples_and_the_slowest_sets_the_time(tmp_path, monkeypatch):
    code = (
        "import sys, tests.test_lightning as t; t.one_of_two_ranks(int(sys.argv[1]), sys.argv[2])"
    )
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_PORT", "1")  # so that Lightning does not look for a free one
    ranks = []
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank)
        command = [sys.executable, "-c", code, rank, tmp_path]
        ranks.append(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE))
    try:
        histories = [
            json.loads(each.communicate(timeout=120)[0].splitlines()[-1]) for each in ranks
        ]
    finally:
        for each in ranks:
            each.kill()
    [window], other = histories
    assert other == [window]
    assert (window["samples_per_second"], window["waiting_share"]) == (60 / 4, 3.75 / 4)
    assert len(pd.read_csv(tmp_path / "lightning_logs/version_0/metrics.csv")) == 1


def wandb_records(path):
    """An offline run is a LevelDB log: blocks of 32 KiB, of records with 7-byte heads."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        length, kind = struct.unpack_from("<HB", content, place + 4)
        pieces += content[place + 7 : place + 7 + length]
        place += 7 + length
        place += (left := -place % 2**15) * (left < 7)
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


def test_weights_and_biases_gets_the_metrics_offline(fake, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logger = lightning.pytorch.loggers.WandbLogger(save_dir=tmp_path)
    try:
        fit(
            ThroughputLogger(window=4, warmup=0),
            Model(fake),
            Rows(fake),
            max_epochs=2,
            logger=logger,
        )
    finally:
        wandb.finish()
        wandb.teardown()
    [path] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in wandb_records(path)
        if record.HasField("history")
    ]
    found = [(row["trainer/global_step"], row["throughput/samples_per_second"]) for row in rows]
    assert found == [(3, 28), (7, 28)]


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_the_extras_are_optional_and_a_missing_one_gives_the_command():
    done = run_python("""
import runpy, sys
sys.modules.update(dict.fromkeys(["lightning", "pytorch_lightning", "hydra", "submitit", "wandb"]))
import stepwatch
print(len([getattr(stepwatch, name) for name in stepwatch.__all__]) > 10)
try:
    import stepwatch.lightning
except ImportError as error:
    print(error)
runpy.run_module("stepwatch.teaching.cluster", run_name="__main__")
""")
    assert done.stdout == "True\nstepwatch.lightning needs lightning. Run: pip install lightning\n"
    assert done.stderr.endswith("pip install lightning hydra-core\n")


def test_it_follows_the_name_under_which_lightning_was_imported():
    code = "import pytorch_lightning as pl, stepwatch.lightning as ours\n"
    code += "assert issubclass(ours.ThroughputLogger, pl.Callback)"
    assert run_python(code).returncode == 0


def pairs(samples, batch_size):
    return DataLoader(TensorDataset(torch.ones(samples, 8), torch.ones(samples)), batch_size)


class TakesAnything(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def total_of(loaders, model=None, **options):
    callback = ThroughputLogger()
    options = {"max_epochs": 1, "plugins": [LightningEnvironment()], **QUIET, **options}
    trainer = lightning.Trainer(callbacks=callback, logger=False, accelerator="cpu", **options)
    trainer.fit(model or TakesAnything(), loaders)
    return callback.state_dict()["total_samples"]


@pytest.mark.parametrize(
    ("loaders", "total"),
    [
        ({"labelled": pairs(160, 16), "unlabelled": DataLoader(torch.ones(1120, 8), 112)}, 1280),
        ([pairs(20, 8), pairs(20, 8)], 40),
        ({"a": [pairs(8, 4), pairs(6, 3)], "b": {"c": pairs(4, 2)}}, 18),
        (CombinedLoader([pairs(8, 4), pairs(30, 10)], "min_size"), 28),
        (CombinedLoader([pairs(8, 4), pairs(30, 10)], "max_size"), 38),
        (CombinedLoader([pairs(8, 4), pairs(30, 10)], "max_size_cycle"), 42),
        (pairs(20, 8), 20),
        (DataLoader([{"x": torch.ones(2), "y": 1}] * 20, 8), 20),
    ],
)
def test_the_samples_of_every_loader_count_once(loaders, total):
    assert total_of(loaders) == total


def test_batches_that_a_hook_has_joined_count_whole():
    class Joining(TakesAnything):
        def on_after_batch_transfer(self, batch, _):
            return torch.cat([part[0] for part in batch.values()])

    assert total_of({"a": pairs(8, 4), "b": pairs(6, 3)}, Joining()) == 14


def test_a_reloaded_loader_may_have_larger_batches():
    class Growing(TakesAnything):
        def train_dataloader(self):
            return pairs(32, 4 * 4**self.current_epoch)

    assert total_of(None, Growing(), max_epochs=2, reload_dataloaders_every_n_epochs=1) == 64


@pytest.mark.parametrize(
    ("join", "total"),
    [
        (lambda a, b: CombinedLoader({"a": a, "b": b}, "min_size"), 28),
        (lambda a, b: CombinedLoader({"a": a, "b": b}, "max_size"), 33),
        (lambda a, b: CombinedLoader([a, b], "max_size_cycle"), 37),
        (lambda a, b: CombinedLoader([a, b], "sequential"), 33),
        (zip, 28),
        (lambda a, b: zip(itertools.cycle(a), b), 37),
        (lambda a, b: zip(torch.ones(3, 5), b, strict=True), 25),
        (lambda a, b: zip(torch.ones(3, 5), torch.ones(3, 5), strict=True), 15),
        (lambda a, b: list(b), 25),
    ],
)
def test_the_meter_counts_several_loaders_in_the_same_way(join, total):
    meter = throughput.ThroughputMeter()
    for _ in meter.watch(join(pairs(8, 4), pairs(25, 10))):
        pass
    assert meter.total_samples == total
