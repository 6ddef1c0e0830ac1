"""The lines that the book invites a reader to paste do what their text promises.

Each is taken from the page, and run in a fresh namespace with the names that the reader supplies.
The code that the book once had, or the obvious mistake, has to fail the same check.
"""

import contextlib
import os
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from book._tools.checkout import ROOT, find_chapters
from book._tools.evidence.notebook import Notebook
from stepwatch.teaching.ranks import run_on_ranks

WORDS, WIDTH, LENGTH, IGNORED = 16, 8, 6, -100
BATCH_SIZES = [1, 2, 3, 5, 6, 7, 8]
TOLERANCE = 1e-5
# Stands for a rank's GPU. Its index tells a move to it from a move to "cpu".
DEVICE = torch.device("cpu", 0)


def chapter(number):
    [path] = find_chapters(ROOT, [number])
    return Notebook.read(path)


def cell(number, id):
    [source] = [cell.source for cell in chapter(number).code_cells if cell.id == id]
    return source


def block(page, words):
    """The one block of Python on a page that has these words."""
    [code] = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if words in code]
    return code


def changed(code, old, new):
    assert code.count(old) == 1
    return code.replace(old, new)


def run(code, **supplied):
    exec(code, supplied)
    return supplied


def cheat_sheet():
    return (ROOT / "book/cheat-sheet.md").read_text("utf-8")


class Tiny(nn.Module):
    """Scores the words at each position. With labels, it answers as Hugging Face's models do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens, labels=None):
        logits = self.head(self.layers(self.embedding(tokens)))
        if labels is None:
            return logits
        return SimpleNamespace(loss=mean_loss(logits[:, :-1], labels[:, 1:]))


def mean_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def texts(count, length=LENGTH, seed=0):
    return torch.randint(WORDS, (count, length), generator=torch.Generator().manual_seed(seed))


def padded(tokens):
    """Labels of unequal lengths. The last two of over two texts have none that count."""
    lengths = 2 + torch.arange(len(tokens)) % (LENGTH - 1)
    if len(tokens) > 2:
        lengths[-2:] = 0
    return tokens.masked_fill(torch.arange(LENGTH) >= lengths[:, None], IGNORED)


def take_gradient(model):
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    model.zero_grad()
    return gradient


def error_of(found, true):
    return ((found - true).norm() / true.norm()).item()


# Accumulation in one process


@pytest.fixture(scope="module")
def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=WORDS, n_layer=1, n_embd=WIDTH, n_head=1, use_cache=False)
    return GPT2LMHeadModel(config).eval()


def chapter_error(code, model, batch_size, is_padded):
    tokens = texts(batch_size)
    labels = padded(tokens) if is_padded else tokens
    model(tokens, labels=labels).loss.backward()
    true, sizes = take_gradient(model), []
    with model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        run(code)["accumulated_backward"](model, tokens, *([labels] if is_padded else []))
    assert max(sizes) <= 2, "a part is at most a quarter of the batch, rounded up"
    return error_of(take_gradient(model), true)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("batch_size", BATCH_SIZES)
def test_chapter_13_accumulates_the_whole_batchs_gradient(gpt2, batch_size, is_padded):
    assert chapter_error(cell("13", "accumulation"), gpt2, batch_size, is_padded) < TOLERANCE


@pytest.mark.parametrize(
    ("weight", "batch_size", "is_padded"),
    [("1 / parts", 2, False), ("1 / parts", 6, False), ("len(x) / len(tokens)", 8, True)],
)
def test_other_weights_fail_that_check(gpt2, weight, batch_size, is_padded):
    code = changed(cell("13", "accumulation"), "counted / total", weight)
    assert chapter_error(code, gpt2, batch_size, is_padded) > 0.1


def cheat_sheet_error(code, batch_size, is_padded):
    torch.manual_seed(0)
    model, x, y = nn.Linear(WIDTH, WORDS), torch.randn(batch_size, WIDTH), texts(batch_size)[:, 0]
    if is_padded:
        y[1:4] = IGNORED
    mean_loss(model(x), y).backward()
    true = take_gradient(model)
    # The sheet leaves out its imports.
    imported = {"torch": torch, "CrossEntropyLoss": nn.CrossEntropyLoss, "checkpoint": checkpoint}
    run(code, **imported, model=model, layer=model, x=x, y=y)
    return error_of(take_gradient(model), true)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("batch_size", BATCH_SIZES)
def test_the_cheat_sheet_accumulates_the_whole_batchs_gradient(batch_size, is_padded):
    assert cheat_sheet_error(block(cheat_sheet(), ".chunk("), batch_size, is_padded) < TOLERANCE


@pytest.mark.parametrize(("batch_size", "is_padded"), [(2, False), (6, False), (8, True)])
def test_a_quarter_of_each_mean_fails_that_check(batch_size, is_padded):
    code = changed(block(cheat_sheet(), ".chunk("), 'reduction="sum"', "")
    assert cheat_sheet_error(changed(code, "/ count", "/ 4"), batch_size, is_padded) > 0.1


# What each of two ranks does


def counting_exchanges(model):
    """Returns a list that gains an item whenever DDP averages this small model's gradients."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def note(exchanges, bucket):
        exchanges.append(bucket.index())
        return allreduce_hook(None, bucket)

    model.register_comm_hook(exchanges := [], note)
    return exchanges


def accumulate_by_the_cell(code):
    # Unequal in their numbers of texts and in their lengths, and alike on both ranks
    by_rank = [[texts(3, 6, rank), texts(1, 2, rank), texts(2, 4, rank)] for rank in range(2)]
    whole, model = Tiny(), DistributedDataParallel(Tiny())
    exchanges = counting_exchanges(model)
    everything = [tokens for parts in by_rank for tokens in parts]
    inputs = torch.cat([tokens[:, :-1].flatten() for tokens in everything])
    targets = torch.cat([tokens[:, 1:].flatten() for tokens in everything])
    mean_loss(whole(inputs), targets).backward()
    run(code, contextlib=contextlib)["accumulate"](model, by_rank[dist.get_rank()], no_sync=True)
    return {"error": error_of(take_gradient(model), take_gradient(whole)), "sent": len(exchanges)}


def accumulate_by_the_recipe(code):
    # Rank 1 has fewer targets than rank 0, and none in its last part.
    inputs, targets = texts(10), padded(texts(10, seed=1))
    whole, model = Tiny(), DistributedDataParallel(Tiny())
    exchanges = counting_exchanges(model)
    mean_loss(whole(inputs), targets).backward()
    own = [each.chunk(2)[dist.get_rank()].split([1, 2, 2]) for each in (inputs, targets)]
    run(code, model=model, parts=list(zip(*own, strict=True)))
    return {"error": error_of(take_gradient(model), take_gradient(whole)), "sent": len(exchanges)}


def accumulate_by_the_cheat_sheet(code):
    def loss_of(part):
        return wrapped[0](part, labels=part).loss

    def wrap(module):
        wrapped.append(DistributedDataParallel(module))
        return wrapped[0]

    whole, wrapped, tokens = Tiny(), [], texts(8)
    whole(tokens, labels=tokens).loss.backward()
    first, last = tokens.chunk(2)[dist.get_rank()].split([3, 1])
    supplied = {"model": Tiny(), "loss_of": loss_of, "part": first, "its_share": 3 / 4}
    model = run(code, DistributedDataParallel=wrap, **supplied)["model"]
    (loss_of(last) / 4).backward()
    return {"error": error_of(take_gradient(model), take_gradient(whole))}


class Moves(TorchFunctionMode):
    """Counts the weights that the reader's lines send to the device in full."""

    weights = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and type(args[0]) is nn.Parameter and args[1] == DEVICE:
            self.weights += args[0].numel()
        return function(*args, **(kwargs or {}))


def share_held(model):
    def count(weight):
        return (weight.to_local() if isinstance(weight, DTensor) else weight).numel()

    return sum(map(count, model.parameters())) / sum(w.numel() for w in model.parameters())


def shard_by_the_cell(code):
    def gpt2(device):
        model = Tiny()
        model.transformer = SimpleNamespace(h=model.layers)
        return model.to(device)

    imported = {"dist": dist, "init_device_mesh": init_device_mesh, "fully_shard": fully_shard}
    with Moves() as moves:
        model = run(code, **imported, gpt2=gpt2)["sharded_gpt2"](DEVICE)
    return {"moved": moves.weights, "held": share_held(model)}


def train_by_the_script(script, recipe, on_meta=False):
    """Runs the DDP script with the recipe for its wrapper, and without its lines about NCCL."""
    imports = script.partition("device = ")[0]
    loop = re.search(r"^model = Distributed.*?\n(.*)dist.destroy", script, re.S | re.M)[1]
    with torch.device("meta" if on_meta else "cpu"):
        model = Tiny()
    with Moves() as moves:
        run(recipe, model=model, device=DEVICE)
    if on_meta:
        model.to_empty(device=DEVICE)
        for layer in (model.embedding, *model.layers, model.head):
            layer.reset_parameters()

    def gathered_loss():
        plain = Tiny()
        plain.load_state_dict({name: w.full_tensor() for name, w in model.state_dict().items()})
        return mean_loss(plain(tokens), tokens).item()

    tokens = texts(64)
    dataset, before = [(text, text) for text in tokens], gathered_loss()
    run(imports + loop, model=model, device=DEVICE, dataset=dataset, loss_fn=mean_loss)
    return {"moved": moves.weights, "held": share_held(model), "fall": before - gathered_loss()}


@pytest.fixture(scope="module")
def on_ranks():
    """Each case's results on two ranks. They share one launch, which takes most of the time."""
    prose = chapter("16").prose
    script, fsdp = block(prose, "init_process_group"), block(prose, "fully_shard(")
    quiet, recipe = cell("16", "accumulate"), block(prose, "all_reduce(total)")
    sharding = cell("16", "fully-shard")
    cases = {
        "cell": (accumulate_by_the_cell, quiet),
        "cell, equal weights": (accumulate_by_the_cell, changed(quiet, "* share", "/ len(parts)")),
        "recipe": (accumulate_by_the_recipe, recipe),
        "recipe, own count": (
            accumulate_by_the_recipe,
            changed(recipe, "dist.all_reduce(total)", "total *= 2"),
        ),
        "cheat sheet": (accumulate_by_the_cheat_sheet, block(cheat_sheet(), "no_sync")),
        "FSDP cell": (shard_by_the_cell, sharding),
        "FSDP cell, moved": (shard_by_the_cell, changed(sharding, '"cpu"', "device")),
        "FSDP": (train_by_the_script, script, fsdp),
        "FSDP, on meta": (train_by_the_script, script, fsdp, True),
        "FSDP, moved": (train_by_the_script, script, changed(fsdp, "*model", "*model.to(device)")),
    }

    def run_cases():
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=2)
        return {name: function(*arguments) for name, (function, *arguments) in cases.items()}

    results = run_on_ranks(run_cases, ranks=2)
    return {name: [each[name] for each in results] for name in cases}


@pytest.mark.parametrize("case", ["cell", "recipe", "cheat sheet"])
def test_accumulating_under_ddp_gives_the_gradient_of_all_the_ranks_tokens(on_ranks, case):
    assert [rank["error"] < TOLERANCE for rank in on_ranks[case]] == [True, True]


@pytest.mark.parametrize("case", ["cell, equal weights", "recipe, own count"])
def test_equal_weights_for_the_parts_or_the_ranks_fail_that_check(on_ranks, case):
    assert [rank["error"] > 0.1 for rank in on_ranks[case]] == [True, True]


@pytest.mark.parametrize("case", ["cell", "recipe"])
def test_accumulating_under_ddp_exchanges_the_gradients_once(on_ranks, case):
    assert [rank["sent"] for rank in on_ranks[case]] == [1, 1]


@pytest.mark.parametrize("case", ["FSDP cell", "FSDP", "FSDP, on meta"])
def test_fsdp_leaves_each_rank_half_and_never_moves_the_whole_model(on_ranks, case):
    assert [(rank["moved"], rank["held"]) for rank in on_ranks[case]] == [(0, 0.5)] * 2


@pytest.mark.parametrize("case", ["FSDP cell, moved", "FSDP, moved"])
def test_moving_the_model_first_fails_that_check(on_ranks, case):
    whole = sum(weight.numel() for weight in Tiny().parameters())
    assert [rank["moved"] for rank in on_ranks[case]] == [whole, whole]


@pytest.mark.parametrize("case", ["FSDP", "FSDP, on meta"])
def test_the_script_trains_under_fsdp(on_ranks, case):
    assert [rank["fall"] > 0.01 for rank in on_ranks[case]] == [True, True]
