"""Real stacks, read at known moments, so that nothing depends on when a sample falls."""

import sys
import tempfile

import lightning
import numpy as np
import pytest
import torch
import transformers
from functorch.compile import make_boxed_func
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from tqdm import tqdm

from stepwatch.profiler.collect import masks
from stepwatch.profiler.collect.stacks import frames_to, place_of


class Seen(dict):
    """Calling it notes the place of its caller, or of the frame so many further out."""

    def __call__(self, name, value=None, out=0):
        frames = frames_to(sys._getframe(1 + out))
        start = max(at for at, each in enumerate(frames) if each.f_code.co_name.startswith("test_"))
        self.setdefault(name, place_of(frames[start:]))
        return value

    def phases(self):
        return {name: place.phase for name, place in self.items()}


@pytest.fixture
def seen():
    return Seen()


def code_at(spot):
    with open(spot[0]) as file:
        return file.readlines()[spot[1] - 1].strip()


class Net(nn.Linear):
    def __init__(self, seen):
        super().__init__(2, 1)
        self.seen = seen
        self.weight.register_hook(lambda grad: seen("backward", grad))

    def forward(self, inputs):
        self.seen("forward" if self.training else "validating")
        return super().forward(inputs)


class Watched(torch.optim.SGD):
    def __init__(self, model, seen):
        super().__init__(model.parameters())
        self.register_step_post_hook(lambda *_: seen("optimizer"))


def test_a_plain_loop(seen):
    model = Net(seen)
    optimizer, transform = Watched(model, seen), nn.Identity()
    transform.register_forward_hook(lambda *_: seen("data"))
    for batch in tqdm(DataLoader(torch.ones(1, 2), collate_fn=lambda rows: transform(rows[0]))):
        model(batch).backward()
        optimizer.step()
        np.apply_along_axis(lambda _: seen("other", 0, out=1), 0, [1])
    assert seen.phases() == {name: name for name in seen} != {}
    assert len(seen) == 5
    assert (seen["other"].function, seen["data"].activity) == ("numpy.apply_along_axis", "fetching")
    assert code_at(seen["other"].line).startswith("np.apply")
    assert code_at(seen["forward"].line).startswith("self.seen(")
    assert code_at(seen["forward"].call_site) == "model(batch).backward()"


def test_a_checkpoints_second_forward_pass_belongs_to_backward(seen):
    layer = nn.Linear(2, 1)
    layer.register_forward_hook(lambda *_: seen(f"call {len(seen)}"))
    checkpoint(layer, torch.ones(2, requires_grad=True), use_reentrant=True).backward()
    assert [*seen.phases().values()] == ["forward", "backward"]


def test_the_users_own_loader_and_validation_are_known_by_their_form(seen):
    def batches():
        yield seen("generator")

    def get_batch():
        seen("function")

    def evaluate():
        Net(seen).eval()(torch.ones(2))

    next(batches()), get_batch(), evaluate()
    assert seen.phases() == {"generator": "data", "function": "data", "validating": "other"}
    assert seen["validating"].activity == "validation"
    assert code_at(seen["validating"].line) == "Net(seen).eval()(torch.ones(2))"


def test_a_function_that_holds_the_whole_loop_is_no_chore_whatever_its_name():
    def evaluate():
        frames = frames_to(sys._getframe())[-1:]
        return place_of(frames), place_of(frames, {evaluate.__code__})

    assert [place.activity for place in evaluate()] == ["validation", ""]


def test_compiling(seen):
    torch.compile(lambda x: x + 1, backend=lambda graph, _: seen("compile", graph))(torch.ones(1))
    assert seen.phases() == {"compile": "compile"}


def test_a_compiled_update_is_no_forward_pass(seen):
    def compiler(graph, _):
        (layer := nn.Identity()).register_forward_hook(lambda *_: seen("update"))
        return make_boxed_func(lambda *inputs: layer(graph(*inputs)))

    (weight := torch.ones(1, requires_grad=True)).sum().backward()
    torch.compile(torch.optim.Adam([weight]).step, backend=aot_autograd(fw_compiler=compiler))()
    assert seen.phases() == {"update": "optimizer"}


@pytest.mark.filterwarnings("ignore")
def test_lightning_runs_its_step_inside_the_optimizers(seen, tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(seen)

        def training_step(self, batch):
            return seen("other", self.net(batch).sum())

        def validation_step(self, batch):
            self.net(batch)

        def on_save_checkpoint(self, _):
            seen("saving")

        def on_train_epoch_start(self):
            seen("framework", out=1)

        def configure_optimizers(self):
            return Watched(self, seen)

    options = {"logger": False, "plugins": [LightningEnvironment()], "accelerator": "cpu"}
    loader = DataLoader(torch.ones(1, 2), collate_fn=lambda rows: seen("data", rows[0]))
    lightning.Trainer(max_epochs=1, default_root_dir=tmp_path, **options).fit(
        Module(), loader, DataLoader(torch.ones(1, 2))
    )
    chores = {name: seen.pop(name) for name in ("validating", "saving", "framework")}
    assert [each.activity for each in chores.values()] == ["validation", "saving", "framework"]
    assert {each.phase for each in chores.values()} == {"other"}
    assert sorted(seen.phases().values()) == ["backward", "data", "forward", "optimizer", "other"]
    assert seen.phases() == {name: name for name in seen}


@pytest.mark.filterwarnings("ignore")
def test_hugging_faces_trainer_and_its_mask(seen):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)
    model, found = transformers.GPT2LMHeadModel(config), []

    def inside(layer, *_):
        seen("forward" if layer.training else "validating")
        found.append(masks.mask_in(frames_to(sys._getframe())))

    def collate(rows):
        ids = torch.tensor([[1, 2, 0, 0], [1, 0, 0, 0]])
        return seen("data", {"input_ids": ids, "labels": ids, "attention_mask": ids.sign()})

    model.transformer.h[0].mlp.register_forward_hook(inside)
    model.lm_head.weight.register_hook(lambda grad: seen("backward", grad))
    with tempfile.TemporaryDirectory() as folder:
        options = {"report_to": [], "eval_strategy": "epoch", "save_strategy": "no"}
        settings = transformers.TrainingArguments(folder, max_steps=1, use_cpu=True, **options)
        optimizers = Watched(model, seen), None
        transformers.Trainer(model, settings, collate, [0, 1], [0], optimizers=optimizers).train()
    assert seen.pop("validating")[:2] == ("other", "validation")
    assert seen.phases() == {name: name for name in ("data", "forward", "backward", "optimizer")}
    assert masks.counts_of(*found[0]) == (8, 4, 3)


REAL = torch.tensor([[1, 1, 0, 0, 0], [1, 0, 0, 0, 0]]).bool()


@pytest.mark.parametrize(
    ("name", "mask", "expected"),
    [
        ("attention_mask", REAL.long(), (10, 4, 3)),
        ("attention_mask", REAL.flip(1), (10, 4, 3)),
        ("attention_mask", torch.ones(2, 5), (10, 10, 10)),
        ("attention_mask", torch.zeros(2, 5).masked_fill(~REAL, -torch.inf), (10, 4, 3)),
        ("src_key_padding_mask", ~REAL, (10, 4, 3)),
        ("mask", REAL, (10, 4, 3)),
        ("mask", ~REAL, (10, 4, 3)),
        ("mask", torch.tensor([[1, 0, 1, 0, 0], [1, 1, 1, 0, 1]]), (0, 0, 0)),
        ("mask", torch.ones(4, 4).tril(), None),
        ("labels", REAL, None),
    ],
)
def test_masks(name, mask, expected):
    class Model(nn.Module):
        def forward(self, batch):
            return masks.mask_in(frames_to(sys._getframe()))

    found = Model()({name: mask})
    assert (found and masks.counts_of(*found)) == expected


def test_only_the_call_that_can_wait_for_a_gpu_is_marked_and_not_its_whole_line(seen):
    class Table:
        def sin(self):
            return seen("sin", self, out=1)

        def to(self, _):
            return seen("to", self, out=1)

        def __float__(self):
            return seen("float", 1.0, out=1)

    float(Table().sin().to(str("é")))  # noqa: UP018
    assert {name: each.may_wait for name, each in seen.items()} == {
        "sin": False,
        "to": True,
        "float": True,
    }
