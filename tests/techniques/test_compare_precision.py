"""The table of modes. Its times come from a simulated clock."""

import copy
import math

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepwatch as sw
from stepwatch.teaching.models import mlp
from tests.techniques.reference import Net


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pretend(monkeypatch, **support):
    monkeypatch.setattr(
        "stepwatch.techniques.precision.accuracy.support_of",
        lambda mode, _: support.get(mode, "native"),
    )


def table_of(model, inputs=None, loss_fn=F.cross_entropy, **options):
    device = next(model.parameters()).device
    inputs = torch.randn(16, 8).to(device) if inputs is None else inputs
    labels = torch.randint(3, (16,)).to(device)
    return sw.compare_precision(model, loss_fn, inputs, labels, **{"seconds": 0.02} | options)


@pytest.fixture
def timed_model(fake):
    """Takes 40 ms in true float32, 20 ms with TF32 convolutions and 28 or 10 ms under autocast."""

    def run(m, x):
        if torch.is_autocast_enabled("cpu"):
            fake.spend(0.028 if torch.get_autocast_dtype("cpu") == torch.float16 else 0.01)
        else:
            fake.spend(0.02 if torch.backends.cudnn.allow_tf32 else 0.04)
        return m.layers(x)

    return Net(run, layers=mlp(8, 8, 3))


def test_each_mode_is_set_against_both_baselines(timed_model, monkeypatch):
    pretend(monkeypatch)
    with sw.precision("fp32"):  # The caller's own flags must not reach the default baseline.
        table = table_of(timed_model, seconds=2)
    frame = table.to_frame()
    assert list(frame.index) == ["fp32", "default", "tf32", "fp16", "bf16"]
    assert frame.vs_fp32.tolist() == pytest.approx([1, 2, 2, 40 / 28, 4])
    assert frame.vs_default.tolist() == pytest.approx([0.5, 1, 1, 20 / 28, 2])
    assert frame.vs_default_verdict.tolist() == ["slower", "same", "same", "slower", "faster"]
    assert table["fp16"].vs_default.interval == pytest.approx((20 / 28, 20 / 28))
    assert "0.714× (0.714× to 0.714×) slower" in repr(table).replace("0.7143", "0.714")
    assert "on the CPU" in table._repr_html_()
    assert [label.get_text() for label in table.plot().get_yticklabels()] == [
        *("fp32", "tf32", "fp16", "bf16")
    ]
    plt.close()


@pytest.mark.parametrize(
    ("options", "verdict"),
    [({"seconds": None}, "faster"), ({"min_rounds": 6}, "faster"), ({}, "inconclusive")],
)
def test_a_slow_step_gets_its_rounds_unless_the_budget_is_given(
    timed_model, fake, monkeypatch, options, verdict
):
    pretend(monkeypatch)
    monkeypatch.setattr(fake, "spend", lambda seconds, spend=fake.spend: spend(20 * seconds))
    assert table_of(timed_model, **options)["bf16"].vs_default.verdict == verdict


def test_a_mode_without_hardware_is_labelled_and_not_timed(timed_model, monkeypatch):
    pretend(monkeypatch, tf32="no effect here", bf16="emulated")
    table = table_of(timed_model, seconds=1)
    assert [mode for mode, row in table.items() if row.median is None] == ["tf32", "bf16"]
    assert (table["bf16"].vs_fp32, table["bf16"].vs_default) == (None, None)
    assert table["bf16"].gradient_error > 1e-4
    for text in (repr(table), table._repr_html_()):
        assert "no effect here" in text
        assert "bf16 has no hardware here, so it was not timed" in text


MODELS = {
    "mlp": lambda: mlp(8, 32, 3),
    "dropout and batch norm": lambda: nn.Sequential(
        nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 3)
    ),
    "attention": lambda: Net(
        lambda m, x: m.e(x.view(16, 2, 4))[:, 0, :3],
        e=nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True),
    ),
    "lstm": lambda: Net(
        lambda m, x: m.r(x.view(16, 2, 4))[0][:, 1], r=nn.LSTM(4, 3, 2, True, True, 0.5)
    ),
    "float32 of its own": lambda: Net(
        lambda m, x: m.a(x.float() @ torch.eye(8, device=x.device)).float(), a=nn.Linear(8, 3)
    ),
    "masked logits": lambda: Net(
        lambda m, x: F.pad(m.a(x), (0, 1), value=-math.inf), a=nn.Linear(8, 3)
    ),
    **{
        f"checkpoint, re-entrant {flag}": lambda flag=flag: Net(
            lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=flag),
            a=nn.Linear(8, 8),
            b=nn.Sequential(nn.Dropout(), nn.Linear(8, 3)),
        )
        for flag in (False, True)
    },
}


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("name", MODELS)
def test_errors_are_the_size_of_each_formats_rounding(name, device):
    table = table_of(MODELS[name]().to(device))
    assert "reference" not in [notice.kind for notice in table.notices]
    for mode, (low, high) in {"fp32": (0, 1e-5), "fp16": (1e-5, 0.02), "bf16": (1e-4, 0.1)}.items():
        if (
            name != "lstm" or mode == "fp32"
        ):  # Whether autocast takes an LSTM depends on the device.
            assert low < table[mode].output_error < high
            assert low < table[mode].gradient_error < high


def test_the_error_is_against_float64():
    model, x = mlp(8, 32, 3), torch.randn(16, 8)
    with torch.autocast("cpu", torch.bfloat16):
        found = model(x)
    exact = copy.deepcopy(model).double()(x.double())
    expected = ((found - exact).norm() / exact.norm()).item()
    assert table_of(model, x, modes="bf16")["bf16"].output_error == pytest.approx(expected)


def test_activation_memory_counts_what_is_saved_and_the_casts(device):
    model = mlp(8, 32, 3).to(device)
    table = table_of(model, loss_fn=lambda outputs, _: outputs.sum())
    rows = 16 * 8 + 16 * 32
    assert table["fp32"].activation_memory == 4 * rows
    assert table["bf16"].activation_memory == 2 * (rows + 32 * 3)


def test_an_overflow_shows_in_the_table(device, monkeypatch):
    pretend(monkeypatch)
    table = table_of(mlp(8, 32, 3).to(device), 1e6 * torch.randn(16, 8, device=device))
    assert (table["fp16"].problem, table["fp16"].median) == ("overflow", None)
    assert table["fp16"].gradient_error == math.inf
    assert table["bf16"].problem is None
    assert "fp16 overflows on this batch. Use bf16" in repr(table)


def test_float16_gets_the_scale_that_a_scaler_would_find(device):
    def table_for(weight):
        return table_of(mlp(8, 3).to(device), loss_fn=lambda *pair: weight * F.cross_entropy(*pair))

    tiny, large = table_for(1e-7)["fp16"], table_for(1000)["fp16"]
    assert (tiny.loss_scale, tiny.problem, large.problem) == (2**16, None, None)
    assert 1 < large.loss_scale < 2**10
    assert max(tiny.gradient_error, large.gradient_error) < 0.01


def test_a_mode_that_raises_does_not_lose_the_others():
    def run(m, x):
        if m.a(x).dtype == torch.float16:
            raise RuntimeError("<no kernel> for Half\nmore")
        return m.a(x)

    table = table_of(Net(run, a=nn.Linear(8, 3)))
    assert table["fp16"].problem == "RuntimeError: <no kernel> for Half"
    assert "&lt;no kernel&gt;" in table._repr_html_()
    assert table["default"].median > 0


@pytest.mark.parametrize(
    ("error", "remedy"),
    [(torch.OutOfMemoryError, "half of the batch"), (RuntimeError, "checkpoint")],
)
def test_a_reference_that_fails_says_why(error, remedy):
    def run(m, x):
        raise error

    with pytest.raises(error, match=remedy):
        table_of(Net(run, a=nn.Linear(8, 3)))


def test_randomness_that_spoils_the_errors_is_noticed():
    draws = torch.Generator()
    model = Net(lambda m, x: m.a(x[torch.randperm(16, generator=draws)]), a=nn.Linear(8, 3))
    assert table_of(model).notices[0].kind == "reference"


@pytest.mark.parametrize("failing_call", [None, 1, 3, 12])
def test_everything_is_left_as_it_was(failing_call):
    calls = []

    def run(m, x):
        calls.append(1)
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        return m.layers(x.mul_(2)) * temperature

    temperature = torch.ones((), requires_grad=True)
    model, x = Net(run, layers=MODELS["dropout and batch norm"]()), torch.randn(16, 8)
    labels, parameters = torch.randint(3, (16,)), list(model.parameters())
    parameters[0].grad = gradient = torch.ones(32, 8)

    def state():
        flags = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
        modes = [each.training for each in model.modules()]
        return copy.deepcopy([model.state_dict(), x, gradient, torch.get_rng_state(), flags, modes])

    before = state()
    try:
        sw.compare_precision(model, F.cross_entropy, x, labels, seconds=0.02)
        assert failing_call is None
    except KeyboardInterrupt:
        assert failing_call
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (parameters[0].grad is gradient, parameters[1].grad, temperature.grad) == (
        True,
        None,
        None,
    )


def test_several_inputs_a_weighted_loss_and_no_grad():
    model = Net(lambda m, x, extra: {"scores": m.a(x + extra["shift"])}, a=nn.Linear(8, 3))
    weights, inputs = torch.rand(3), (torch.randn(16, 8), {"shift": torch.ones(8)})
    with torch.no_grad():
        table = table_of(
            model,
            inputs,
            lambda out, y: F.cross_entropy(out["scores"], y, weights, reduction="none"),
        )
    assert table["fp32"].gradient_error < 1e-5


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"modes": ["half"]}, ValueError, "Choose from.*'fp16'"),
        ({"seconds": 0}, ValueError, "seconds must be positive"),
        ({"model": mlp(8, 3).half()}, ValueError, r"0.weight is torch.float16.*\.float\(\)"),
        ({"model": mlp(8, 3).requires_grad_(False)}, ValueError, "no trainable"),
        ({"model": nn.LazyLinear(3)}, ValueError, "Call the model once"),
        ({"loss_fn": "mse"}, TypeError, "loss_fn must be a function"),
        ({"loss_fn": lambda out, y: out.sum().item()}, ValueError, "must return a tensor"),
        ({"inputs": torch.full((16, 8), math.nan)}, ValueError, "even in float64"),
        ({"loss_fn": lambda out, y: out[:0].sum()}, ValueError, "Every gradient is zero"),
        ({"inputs": torch.ones(16, 8).half()}, RuntimeError, "Half and Float"),
    ],
)
def test_a_bad_request(change, error, message):
    with pytest.raises(error, match=message):
        table_of(**{"model": mlp(8, 3)} | change)
