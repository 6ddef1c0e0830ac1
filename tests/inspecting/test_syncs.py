"""Each case runs on the lint, and on a GPU against PyTorch's own report."""

import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import stepwatch as sw
from stepwatch.teaching.models import mlp, small_cnn
from workloads.transformer import SmallTransformer

SYNCS = {
    "item": lambda x, mask, index: x.sum().item(),
    "if": lambda x, mask, index: 1 if x.sum() > 0 else 0,
    "float": lambda x, mask, index: float(x[0]),
    "cpu": lambda x, mask, index: x.cpu(),
    "tolist": lambda x, mask, index: x.tolist(),
    "print": lambda x, mask, index: str(x),
    "format": lambda x, mask, index: f"{x[0]:.2f}",
    "nonzero": lambda x, mask, index: mask.nonzero(),
    "mask": lambda x, mask, index: x[mask],
    "write through a mask": lambda x, mask, index: x.__setitem__(mask, x[:2] + 1),
    "write a number by index": lambda x, mask, index: x.__setitem__(index, 1.0),
    "list index": lambda x, mask, index: x[[0, 2]],
    "tensor bound": lambda x, mask, index: x[: index[1]],
    "one_hot": lambda x, mask, index: F.one_hot(index),
    "repeat": lambda x, mask, index: x[:2].repeat_interleave(index),
    "unique": lambda x, mask, index: index.unique(),
    "masked_select": lambda x, mask, index: x.masked_select(mask),
    "bincount": lambda x, mask, index: index.bincount(),
    "where": lambda x, mask, index: torch.where(mask),
    "equal": lambda x, mask, index: torch.equal(x, x + 1),
    "upload": lambda x, mask, index: torch.tensor([1.0], device=x.device),
    "new_tensor": lambda x, mask, index: x.new_tensor([1.0]),
    "inverse": lambda x, mask, index: torch.linalg.inv(x.view(2, 2)),
    "validation": lambda x, mask, index: torch.distributions.Categorical(x, validate_args=True),
}
CLEAN = {
    "shape": lambda x, mask, index: (len(x), x.shape, x.dtype, x.to(x.device)),
    "index": lambda x, mask, index: x[index],
    "fill through a mask": lambda x, mask, index: x.__setitem__(mask, 1.0),
    "write by index": lambda x, mask, index: x.__setitem__(index, x[:2] + 1),
    "fill a slice": lambda x, mask, index: x.__setitem__(slice(1), 1.0),
    "one_hot": lambda x, mask, index: (F.one_hot(index, 3), F.one_hot(index, num_classes=3)),
    "repeat": lambda x, mask, index: x[:2].repeat_interleave(index, output_size=2),
    "repeat by a number": lambda x, mask, index: x.repeat_interleave(2),
    "where": lambda x, mask, index: torch.where(mask, x, 0),
    "as_tensor": lambda x, mask, index: torch.as_tensor(x, device=x.device),
    "sampling": lambda x, mask, index: (x.topk(2), x.multinomial(2), torch.searchsorted(x, x)),
}


def found_in(case, device):
    x = torch.arange(1.0, 5, device=device)
    arguments = x, x > 2, torch.tensor([0, 2], device=device)
    return sw.find_syncs(lambda: case(*arguments), device=device)


@pytest.mark.parametrize("name", SYNCS)
def test_a_sync_is_found_at_its_line(name, device):
    places = {(sync.filename, sync.lineno) for sync in found_in(SYNCS[name], device)}
    assert places == {(__file__, SYNCS[name].__code__.co_firstlineno)}


@pytest.mark.parametrize("name", CLEAN)
def test_a_lookalike_raises_no_alarm(name, device):
    assert found_in(CLEAN[name], device) == []


STOCK = ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop"]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", STOCK)
def test_a_clean_step_with_a_stock_optimizer(name, foreach, device):
    model = nn.Sequential(mlp(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)).to(device)
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1, foreach=foreach)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    inputs, labels = torch.randn(4, 3, device=device), torch.ones(4, device=device).long()

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()

    assert sw.find_syncs(step, device=device) == sw.find_syncs(step, device=device) == []


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("build", [small_cnn, SmallTransformer])
def test_a_scaler_waits_unless_the_optimizer_is_fused(build, fused, device):
    model = build().to(device)
    inputs = torch.ones(2, 1, 28, 28) if build is small_cnn else torch.ones(2, 8).long()
    inputs, scaler = inputs.to(device), torch.amp.GradScaler(device.type)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def step():
        scaler.scale(model(inputs).mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    found = [sync.code for sync in sw.find_syncs(step, device=device)]
    assert found == ([] if fused else ["scaler.step(optimizer)"])


def test_syncs_in_the_backward_pass_are_found(device):
    class Chatty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            for _ in range(3):
                grad.sum().item()
            return grad

    x = torch.ones(3, device=device, requires_grad=True)
    x.register_hook(lambda grad: grad.tolist() and None)
    found = sw.find_syncs(lambda: Chatty.apply(x).sum().backward(), device=device)
    assert [(sync.code, sync.count) for sync in found] == [
        ("grad.sum().item()", 3),
        ("x.register_hook(lambda grad: grad.tolist() and None)", 1),
    ]


def test_a_built_in_backward_is_charged_to_the_call(device):
    x = torch.ones(3, device=device, requires_grad=True)
    loss = x[x > 0].sum()

    def step():
        loss.backward()

    assert [sync.code for sync in sw.find_syncs(step, device=device)] == ["loss.backward()"]


def test_a_loaders_own_tensors_stay_on_the_host(device):
    loader = DataLoader(torch.arange(8.0), 4, shuffle=True)
    assert sw.find_syncs(lambda: next(iter(loader)), device=device) == []


def test_the_result_says_what_it_can_miss(device):
    for case in (SYNCS["if"], CLEAN["index"]):
        found = found_in(case, device)
        assert found.method == {"cpu": "lint", "cuda": "cuda"}[device.type]
        assert "miss" in found.limits
        assert found.limits in repr(found)
        assert len(found.to_frame()) == len(found)
    assert "x.sum() &gt; 0" in found_in(SYNCS["if"], device)._repr_html_()


def test_everything_is_put_back_after_an_error(device):
    def state():
        mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
        modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
        threads = torch._C._is_multithreading_enabled()
        return mode, modes, threads, warnings.showwarning, torch.autograd._engine_run_backward

    def step():
        warnings.warn("the user's own", stacklevel=1)
        raise KeyError

    with pytest.warns(UserWarning, match="own"):  # noqa: PT031
        before = state()
        with pytest.raises(KeyError):
            sw.find_syncs(step, device=device)
        assert state() == before


def test_a_result_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match="not its result"):
        sw.find_syncs(torch.ones(1))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: torch.as_tensor(data=[[x[0]], [x[1]]]),
        lambda x: torch.save({"x": x}, io.BytesIO()),
        lambda x: torch.save(torch.nn.Parameter(x), io.BytesIO()),
    ],
)
def test_the_lint_sees_reads_that_reach_no_operator(read):
    values = torch.ones(2)
    assert [sync.reason for sync in sw.find_syncs(lambda: read(values), device="cpu")] == [
        "reads a value back"
    ]
