"""What the per-example helpers refuse, report and leave behind, and the traps that they avoid."""

import copy
import gc
import io
import random
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stepwatch as sw
from stepwatch.measuring.memory import free_memory, peak_memory_of
from stepwatch.teaching.models import mlp
from tests.techniques.reference import Net, assert_right, norms_of, one_by_one, squares
from workloads.transformer import SmallTransformer

pytestmark = pytest.mark.filterwarnings("ignore:Used .* and not")
each_method = pytest.mark.parametrize("method", ["hooks", "vmap", "loop"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch(*shape, size=6):
    return torch.randn(size, *shape or [4]).double(), torch.randn(size).double()


def pair(run):
    return Net(run, a=nn.Linear(4, 4), b=nn.Linear(4, 4)).double()


def clip(model, loss_fn, inputs, targets, **options):
    return sw.clipped_grad_sum(model, loss_fn, inputs, targets, **{"max_norm": 1} | options)


def counting(calls):
    return pair(lambda m, x: (calls.append(len(x)), m.b(m.a(x).tanh()))[1])


# Coupling


@pytest.mark.parametrize("helper", [sw.per_example_grads, clip])
@pytest.mark.parametrize(
    ("training", "statistics", "cause"),
    [(True, True, "in training mode"), (False, False, "without running statistics")],
)
def test_batch_norm_is_refused_by_name(helper, training, statistics, cause):
    norm = nn.BatchNorm2d(3, track_running_stats=statistics)
    model = Net(lambda m, x: m.norm(m.conv(x)), conv=nn.Conv2d(1, 3, 2), norm=norm).double()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=f"'norm' .* is a BatchNorm layer {cause}.*GroupNorm"):
        helper(model.train(training), squares, *batch(1, 4, 4, size=4))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


COUPLINGS = {
    "mean": lambda x: x - x.mean(0),
    "detached mean": lambda x: x - x.mean(0).detach(),
    "weak": lambda x: x - 1e-5 * x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "running sum": lambda x: x.cumsum(0),
    "neighbour": lambda x: x + x.roll(1, 0),
    "first row": lambda x: x + x[:1],
    "largest value": lambda x: x / x.abs().max(),
    "functional batch norm": lambda x: F.batch_norm(x, None, None, training=True),
}


@each_method
@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize("name", COUPLINGS)
def test_hidden_coupling_is_refused_by_name(name, place, method):
    layers = [nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 4)]
    layers.insert(place, Net(lambda _, x: COUPLINGS[name](x)))
    with pytest.raises(ValueError, match=rf"'{place}' \(Net\) couples the examples.*LayerNorm"):
        clip(nn.Sequential(*layers).double(), squares, *batch(), method=method)


def test_coupling_shows_in_a_large_float32_batch(device):
    model = pair(lambda m, x: m.b(m.a(x) - m.a(x).mean(0))).float().to(device)
    inputs, targets = (each.float().to(device) for each in batch(size=1024))
    with pytest.raises(ValueError, match=r"The model \(Net\) couples"):
        clip(model, squares, inputs, targets)


def test_coupling_shows_behind_a_head_of_zeros():
    model = pair(lambda m, x: m.b(m.a(x - x.mean(0))))
    nn.init.zeros_(model.b.weight)
    with pytest.raises(ValueError, match="couples"):
        clip(model, squares, *batch())


def test_attention_over_the_batch_is_refused():
    forgot_batch_first = nn.TransformerEncoderLayer(4, 2, 8).double()
    with pytest.raises(ValueError, match=r"self_attn' \(MultiheadAttention\) couples"):
        clip(forgot_batch_first, squares, *batch(3, 4))


def test_a_loss_that_couples_is_refused():
    with pytest.raises(ValueError, match=r"^loss_fn.*couples"):
        clip(mlp(4, 3).double(), lambda out, y: squares(out, y / y.std()), *batch())


def test_a_batch_that_cannot_show_coupling_settles_nothing():
    model = pair(lambda m, x: m.b(m.a(x - x.mean(0))))
    inputs, targets = batch()
    clip(model, squares, inputs[:1], targets[:1])
    clip(model, squares, inputs[:1].expand(6, 4), targets)
    with pytest.raises(ValueError, match="couples"):
        clip(model, squares, inputs, targets)


def test_coupling_that_is_switched_on_later_is_refused():
    model = pair(lambda m, x: m.b(m.a(x - x.mean(0) if m.centre else x)))
    model.centre = False
    clip(model, squares, *batch())
    model.centre = True
    with pytest.raises(ValueError, match="couples"):
        clip(model, squares, *batch())


def test_randomness_that_no_seed_repeats_is_named():
    own = random.Random(0)
    model = pair(lambda m, x: m.b(m.a(x + own.random())))
    with pytest.raises(ValueError, match=r"other losses each time.*global generator"):
        clip(model, squares, *batch())


def test_the_probes_run_once_whatever_the_batch_size():
    calls = []
    model = counting(calls)
    for size in (6, 6, 9, 40):
        calls.clear()
        clip(model, lambda out, y: squares(out, y), *batch(size=size))
    assert calls == [40]


# Traps for the fast path


def test_rows_that_are_sorted_by_value_are_checked_in_every_batch():
    def run(m, x):
        order = x[:, 0].argsort()
        return m.b(m.a(x[order])[order.argsort()])

    model = pair(run)
    inputs, targets = batch(size=40)
    inputs = inputs[inputs[:, 0].argsort()]
    assert assert_right(model, squares, inputs, targets).method == "hooks"
    inputs[[3, 19]] = inputs[[19, 3]]  # sixteen apart, so that their first labels are equal
    assert assert_right(model, squares, inputs, targets).method == "vmap"


def by_index(m, x, order):
    return m.b(m.a(x[order])[order])


def by_matrix(m, x, order):
    swap = torch.eye(len(x)).double()[order]
    return m.b(swap @ m.a(swap @ x))


def by_branch(m, x, order):
    return m.b(m.a(x) if order[0] == 0 else m.a(x.flip(0)).flip(0))


def by_diagonal(m, x, order):
    """Each example is a column. While the order is the rows' own, the picks follow the rows too."""
    columns = m.a(x[None].expand(len(x), -1, -1).flatten(0, 1)).view(len(x), len(x), -1)
    return m.b(columns.gather(1, order.view(-1, 1, 1).expand(-1, 1, 4))[:, 0][order])


@pytest.mark.parametrize("route", [by_index, by_matrix, by_branch, by_diagonal])
def test_rows_that_a_value_steers_are_probed_again_when_it_changes(route):
    def steered(m, x):
        return route(m, x, (m.order if len(x) == 6 else torch.arange(len(x))) + 0 * x[:, 0].long())

    model, request = pair(steered), (squares, *batch())
    for order in ([0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5], [1, 0, 2, 3, 5, 4]):
        model.order = torch.tensor(order)
        assert_right(model, *request)


def test_a_fallback_is_remembered_and_said_once():
    calls = []

    def run(m, x):
        calls.append(len(x))
        return m.b(x.mm(m.a.weight) if x.sum() < torch.inf else x)

    model = pair(run)
    with pytest.warns(UserWarning, match="Used loop and not hooks: a.weight"):
        clip(model, squares, *batch())
    for size in (6, 7, 8, 9, 10):
        calls.clear()
        with warnings.catch_warnings(action="error"):
            assert clip(model, squares, *batch(size=size))[0].method == "loop"
        assert (calls == [1] * size) == (size in (6, 10))


def test_a_slower_method_takes_over_from_the_chunk_that_hooks_cannot_do():
    model = pair(lambda m, x: m.b(x.mm(m.a.weight.T) + m.a.bias if x.min() > 9 else m.a(x)))
    inputs, targets = batch(size=9)
    inputs[3:6] += 20
    assert assert_right(model, squares, inputs, targets, chunk_size=3).method == "loop"


def test_losses_that_no_parameter_reaches_have_norms_of_zero():
    model, (inputs, targets) = pair(lambda m, x: m.a(x) if m.is_used else x), batch()
    for is_used in (True, False):
        model.is_used = is_used
        total, norms = clip(model, squares, inputs.requires_grad_(), targets)
    assert not any(each.any() for each in (norms, *total.values()))


@each_method
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_checkpoint_that_would_lose_its_gradients_is_refused_by_name(method):
    model = pair(lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=True)))
    with pytest.raises(ValueError, match=r"a\.weight is used inside a re-entrant.*use_reentrant"):
        clip(model, squares, *batch(), method=method)
    inputs, targets = batch()
    found = sw.per_example_grads(
        model.eval(), squares, inputs.requires_grad_(), targets, method=method
    )
    torch.testing.assert_close(found, one_by_one(model, squares, inputs, targets))
    model.a.requires_grad_(False)
    assert_right(model, squares, *batch(), method=method)


def test_an_own_loss_that_is_no_plain_mean_runs_each_example_alone():
    model, (inputs, _) = pair(lambda m, x: {"loss": m.b(m.a(x)).square().mean().sqrt()}), batch()
    found = sw.per_example_grads(model, None, inputs)
    assert (found.method, "own loss" in found.skipped["hooks"]) == ("vmap", True)
    torch.testing.assert_close(found, one_by_one(model, lambda out, _: out["loss"], inputs, inputs))


def test_rows_are_found_again_after_gradients_of_zero():
    model = pair(lambda m, x: m.b(m.a(x.transpose(0, 1)).transpose(0, 1)))
    inputs, targets = batch(6, 4)
    nn.init.zeros_(model.b.weight)
    assert_right(model, squares, inputs, targets)
    nn.init.normal_(model.b.weight)
    assert assert_right(model, squares, inputs, targets).method == "hooks"


def test_rows_are_found_again_after_sequences_of_one():
    model = pair(lambda m, x: m.b(m.a(x.transpose(0, 1)).transpose(0, 1)))
    for length in (1, 6, 3):
        assert assert_right(model, squares, *batch(length, 4)).method == "hooks"


NOISES = {
    "none": lambda x: x,
    "functional dropout": lambda x: F.dropout(x, 0.1),
    "attention dropout": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=0.1),
    "added noise": lambda x: x + torch.randn_like(x) * torch.randint(1, 3, (len(x), 1)),
    "drop path": lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.9),
}


@pytest.mark.parametrize("noise", NOISES)
def test_a_loss_that_divides_by_the_batch_size_is_noticed(noise):
    model = pair(lambda m, x: m.b(NOISES[noise](m.a(x))))
    inputs, targets = batch()

    def loss_fn(outputs, targets, mean):
        losses = squares(outputs, targets) * (targets != 0)
        return losses / len(targets) if mean else losses

    targets[-1] = 0
    for mean, method in ((False, "hooks"), (True, "vmap")):
        assert clip(model, partial(loss_fn, mean=mean), inputs, targets)[0].method == method


def test_losses_too_small_to_show_a_difference_settle_nothing():
    model, (inputs, targets) = mlp(4, 3).double(), batch()
    for scale, method in ((1e-17, "vmap"), (1, "hooks"), (1e-17, "hooks")):
        scaled = partial(lambda out, y, by: by * squares(out, y), by=scale)
        assert clip(model, scaled, inputs, targets)[0].method == method


def test_a_new_branch_is_probed_until_a_batch_can_show_its_coupling():
    model = pair(lambda m, x: m.b(m.a(x - x.mean(0) / 2 if m.centre else x)))
    (inputs, targets), model.centre = batch(), False
    clip(model, squares, inputs, targets)
    model.centre = True
    clip(model, squares, inputs[:1].expand(6, 4), targets)
    with pytest.raises(ValueError, match="couples"):
        clip(model, squares, inputs, targets)


def test_rows_are_found_again_for_another_length():
    def siamese(m, x):
        first, second = m.a(torch.cat([x, x.sin()])).chunk(2)
        return m.b(first * second)

    model = pair(siamese)
    methods = [assert_right(model, squares, *batch(length, 4)).method for length in (1, 4, 1)]
    assert methods == ["hooks", "vmap", "hooks"]


def test_a_batch_size_that_misleads_the_hooks_does_not_rule_them_out():
    model = Net(lambda m, x: (x.transpose(0, 1) * m.w).sum(0), w=nn.Parameter(torch.randn(4)))
    found = [assert_right(model.double(), squares, *batch(5, 4, size=n)).method for n in (8, 5, 8)]
    assert found == ["hooks", "vmap", "hooks"]


def packed(m, x, lengths):
    sequences = rnn.pack_padded_sequence(x, lengths, batch_first=True)
    outputs = sequences._replace(data=m.a(sequences.data))
    return m.drop(rnn.pad_packed_sequence(outputs, batch_first=True)[0]).sum(1)


def test_packed_sequences_sorted_by_length():
    model = Net(packed, a=nn.Linear(4, 4), drop=nn.Dropout(0.2)).double().eval()
    inputs, targets = batch(5, 4, size=4)
    for lengths in ([5, 5, 5, 5], [5, 4, 2, 1]):
        assert_right(model, squares, (inputs, torch.tensor(lengths)), targets)
    # The probe's batch is shorter, so dropout would draw other masks for it.
    assert clip(model.train(), squares, (inputs, torch.tensor(lengths)), targets)[1].all()


def test_a_model_that_rejects_the_probes_batch_runs_each_example_alone():
    def run(m, x):
        assert len(x.unique(dim=0)) == len(x)
        return m.b(m.a(x))

    assert "rejects" in assert_right(pair(run), squares, *batch()).skipped["hooks"]


def test_a_checkpoint_with_dropout_inside():
    model = pair(lambda m, x: checkpoint(lambda h: m.b(F.dropout(h)), m.a(x), use_reentrant=False))
    assert clip(model, squares, *batch())[0].method == "hooks"


def test_autocast_inside_the_model_stays_on_the_fast_path():
    model = pair(torch.autocast("cpu", torch.bfloat16)(lambda m, x: m.b(m.a(x).tanh()))).float()
    assert clip(model, squares, torch.randn(6, 4), torch.randn(6))[0].method == "hooks"


def test_an_input_changed_after_its_use_raises_as_in_an_ordinary_pass():
    def run(m, x):
        out = m.a(x)
        x.zero_()
        return m.b(out)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        clip(pair(run), squares, *batch())


def test_uses_that_nearly_cancel_keep_their_norm(device):
    critic = Net(lambda m, real, fake: m.a(real) - m.a(fake), a=nn.Linear(64, 64)).to(device)
    real = 1000 * torch.randn(8, 64, device=device)
    inputs = (real, real + 0.1 * torch.randn_like(real))
    for pairs in ((real, torch.randn_like(real)), inputs):  # The probes get an easy batch.
        total, norms = clip(critic, lambda out, _: out.sum(1), pairs, None)
    torch.testing.assert_close(norms, 8 * (inputs[0] - inputs[1]).norm(dim=1), rtol=1e-2, atol=0)
    assert total.method == "hooks"


@each_method
def test_a_critic_called_twice_gives_one_gradient_for_each_pair(method):
    critic = Net(lambda m, real, fake: m.a(real) - m.a(fake), a=nn.Linear(3, 1))
    real, fake = torch.randn(2, 4, 3)
    found = sw.per_example_grads(critic, lambda out, _: out, (real, fake), None, method=method)
    torch.testing.assert_close(found["a.weight"][:, 0], real - fake)
    assert found["a.bias"].tolist() == [[0]] * 4


@each_method
def test_dropout_gives_each_row_its_own_mask(method, device):
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.Linear(64, 1)).to(device)
    rows = torch.ones(4, 4, device=device), torch.ones(4, device=device)
    found = sw.per_example_grads(model, squares, *rows, method=method)
    assert found.method == method
    assert len((found["0.bias"] == 0).unique(dim=0)) == 4
    found = sw.per_example_grads(model.eval(), squares, *rows, method=method)["0.bias"]
    torch.testing.assert_close(found, found[:1].expand(4, -1))


def test_with_dropout_the_gradients_add_up_to_the_batchs_and_the_probes_draw_nothing(device):
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).double().to(device)
    inputs, targets = (each.to(device) for each in batch(3, 4))
    torch.manual_seed(1)
    found = sw.per_example_grads(model, squares, inputs, targets)
    torch.manual_seed(1)
    squares(model(inputs), targets).sum().backward()
    assert found.method == "hooks"
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(found[name].sum(0), parameter.grad)


@each_method
def test_a_model_that_squeezes_its_output(method):
    model = Net(lambda m, x: m.a(x).squeeze(), a=nn.Linear(4, 1)).double()
    inputs, targets = batch()
    loss_fn = nn.BCEWithLogitsLoss(reduction="none")
    expected = model(inputs).sigmoid() - targets
    for size in (6, 1):
        found = sw.per_example_grads(model, loss_fn, inputs[:size], targets[:size], method=method)
        torch.testing.assert_close(found["a.bias"][:, 0], expected[:size])


def test_a_loss_that_reads_the_weights():
    model = mlp(4, 3).double()

    def decayed(outputs, targets):
        return squares(outputs, targets) + sum(each.square().sum() for each in model.parameters())

    assert_right(model, decayed, *batch())


def test_several_inputs_and_targets():
    model = pair(lambda m, x, mask: m.b(m.a(x) * mask))
    (inputs, targets), mask = batch(), torch.rand(6, 4) < 0.7
    found = sw.per_example_grads(
        model, lambda out, y: squares(out, y[0] + y[1]), [inputs, mask], (targets, targets)
    )
    torch.testing.assert_close(found, one_by_one(model, squares, (inputs, mask), 2 * targets))


def test_freezing_and_thawing_between_calls():
    model = mlp(4, 4, 3).double()
    for trainable in (False, True):
        model[0].requires_grad_(trainable)
        assert len(assert_right(model, squares, *batch())) == 2 + 2 * trainable


@each_method
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_taken_even_where_they_are_off(mode, method):
    model, (inputs, targets) = mlp(4, 3).double(), batch()
    with mode():
        found = sw.per_example_grads(model, squares, inputs + 0, targets, method=method)
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(found, one_by_one(model, squares, inputs, targets))


@each_method
def test_no_two_results_share_memory(method):
    found = sw.per_example_grads(
        pair(lambda m, x: m.a(x) + m.b(x)), squares, *batch(), method=method
    )
    found["a.bias"].zero_()
    assert found["b.bias"].all()
    assert not any(each.requires_grad for each in found.values())


# Bad requests


@each_method
@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda out, y: out.mean(), 'already reduced.*reduction="none"'),
        (lambda out, y: out.mean()[None], r"shape \(1,\) for a batch of 6"),
        (lambda out, y: out, r"shape \(6, 3\) for a batch of 6.*sum\(1\)"),
        (lambda out, y: 1.0, "returned a float"),
        (lambda out, y: squares(out, y).detach(), "do not depend on any trainable"),
    ],
)
def test_a_bad_loss(loss_fn, message, method):
    with pytest.raises(ValueError, match=message):
        clip(mlp(4, 3).double(), loss_fn, *batch(), method=method)


@each_method
def test_a_reduced_loss_is_refused_after_a_good_one(method):
    model, inputs, labels = mlp(4, 3), torch.randn(6, 4), torch.randint(3, (6,))
    clip(model, nn.CrossEntropyLoss(reduction="none"), inputs, labels, method=method)
    with pytest.raises(ValueError, match="already reduced"):
        clip(model, nn.CrossEntropyLoss(), inputs, labels, method=method)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"targets": torch.ones(5)}, ValueError, "inputs has 6, targets has 5"),
        ({"inputs": (torch.ones(6, 4), torch.ones(2))}, ValueError, r"inputs\[1\] has 2"),
        ({"inputs": torch.ones(0, 4), "targets": torch.ones(0)}, ValueError, "empty.*noise"),
        ({"inputs": torch.tensor(1.0)}, ValueError, "no batch dimension"),
        ({"inputs": {"x": torch.ones(6, 4)}}, TypeError, "not the names of forward"),
        ({"inputs": ()}, TypeError, "tuple of tensors"),
        ({"model": mlp(4, 3).requires_grad_(False)}, ValueError, "no trainable.*requires_grad_"),
        ({"model": nn.LazyLinear(3)}, ValueError, "Call the model once"),
        ({"model": torch.sin}, TypeError, "nn.Module"),
        ({"loss_fn": torch.ones(6)}, TypeError, "loss_fn must be a function"),
        ({"method": "ghost"}, ValueError, "'auto', 'hooks', 'vmap', 'loop'"),
        *(({"chunk_size": bad}, ValueError, "whole number") for bad in (0, 2.5)),
        *(({"max_norm": bad}, ValueError, "positive") for bad in (0, -1, torch.nan, torch.inf)),
        *(({"max_norm": bad}, TypeError, "a number") for bad in (None, "1", True, torch.ones(2))),
    ],
)
def test_a_bad_request(change, error, message):
    request = {"model": mlp(4, 3), "loss_fn": squares, "max_norm": 1}
    request |= {"inputs": torch.ones(6, 4), "targets": torch.ones(6)}
    with pytest.raises(error, match=message):
        sw.clipped_grad_sum(**request | change)


def test_a_named_method_that_would_be_wrong_gives_way_with_a_warning():
    model = nn.Sequential(nn.Linear(4, 4), nn.PReLU()).double()
    with pytest.warns(UserWarning, match="Used vmap and not hooks: 1.weight is used") as caught:
        result = assert_right(model, squares, *batch(), method="hooks")
    assert caught[0].filename.endswith("reference.py")
    assert repr(result).startswith("Gradients by vmap\n  0.weight: (4, 4)")
    assert "Not by hooks: 1.weight" in repr(result)


@each_method
@pytest.mark.parametrize("seen_before", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_gradient_is_reported(bad, seen_before, method, device):
    model = mlp(4, 3).double().to(device)
    inputs, targets = (each.to(device) for each in batch())
    if seen_before:
        clip(model, squares, inputs, targets, method=method)
    inputs[2, 0] = bad
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        total, norms = clip(model, squares, inputs, targets, method=method)
        found = sw.per_example_grads(model, squares, inputs, targets, method=method)
    assert sum("1 of 6 examples (index 2)" in str(each.message) for each in caught) == 2
    assert norms.isfinite().tolist() == norms_of(found).isfinite().tolist()
    assert (~norms.isfinite()).nonzero().tolist() == [[2]]
    assert all(each.isnan().all() for each in total.values())


def test_a_norm_that_overflows_does_not_drop_its_example():
    inputs = torch.randn(3, 4)
    model, loss_fn = mlp(4, 3), lambda out, _: out.sum(1)
    clip(model, loss_fn, inputs, None)
    inputs[1] = 1e30
    with pytest.warns(RuntimeWarning, match="index 1"):
        total, _ = clip(model, loss_fn, inputs, None)
    assert total["0.weight"].isnan().all()


def test_gradients_of_zero_have_a_sum_of_zero():
    total, norms = clip(mlp(4, 3).double(), lambda out, y: 0 * squares(out, y), *batch())
    assert not any(each.any() for each in (norms, *total.values()))


# What is left behind


@each_method
@pytest.mark.filterwarnings("ignore:Used")
@pytest.mark.parametrize("fail_from", [None, 1, 3, 5, 8, 11])
def test_nothing_is_left_behind(fail_from, method):
    made = []

    def run(m, x):
        m.steps += 1
        m.last = hidden = m.a(x.mul_(2))
        made.append(weakref.ref(hidden))
        if fail_from and len(made) >= fail_from:
            raise ZeroDivisionError
        return m.b(hidden)

    model = pair(run)
    model.register_buffer("steps", torch.zeros(()))
    model.a.weight.grad = gradient = torch.ones(4, 4).double()
    inputs, targets = batch()
    steps, attributes, before = model.steps, set(vars(model)), inputs.clone()
    try:
        clip(model, squares, inputs.requires_grad_(), targets, method=method)
        assert fail_from is None or len(made) < fail_from
    except ZeroDivisionError:
        assert fail_from is not None
    gc.collect()
    assert not any(reference() is not None for reference in made)
    assert model.steps is steps
    assert (steps.item(), set(vars(model))) == (0, attributes)
    assert model.a.weight.grad is gradient
    assert (gradient.eq(1).all(), model.b.weight.grad, inputs.grad) == (True, None, None)
    assert torch.equal(inputs, before)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not torch._C._len_torch_function_stack()


def doubles_its_input_later(m, x):
    return m.b(m.a(x.mul_(2) if m.doubles else x))


def test_a_write_to_the_input_in_a_new_branch_reaches_only_a_copy():
    model, (inputs, targets) = pair(doubles_its_input_later), batch()
    before = inputs.clone()
    for doubles in (False, True, True):
        model.doubles = doubles
        assert assert_right(model, squares, inputs, targets).method == "hooks"
        assert torch.equal(inputs, before)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_write_to_the_input_that_python_cannot_see_reaches_only_a_copy():
    double = torch.jit.CompilationUnit("def double(x):\n    return x.mul_(2)\n").double
    model, (inputs, targets) = pair(lambda m, x: (double(x), m.b(m.a(x)))[1]), batch()
    before = inputs.clone()
    assert assert_right(model, squares, inputs, targets).method == "hooks"
    assert torch.equal(inputs, before)


def test_a_checkpoint_reaches_no_grad_and_no_optimizer_hook():
    model, steps = pair(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True)), []
    model.b.weight.grad = torch.ones(4, 4).double()
    model.b.weight.register_post_accumulate_grad_hook(steps.append)
    assert clip(model, squares, *batch())[0].method == "loop"
    assert (model.b.weight.grad.eq(1).all(), model.a.weight.grad, steps) == (True, None, [])
    model(batch()[0]).sum().backward()
    assert len(steps) == 1


def test_the_model_is_not_kept_alive():
    model = mlp(4, 3).double()
    clip(model, squares, *batch())
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_saved_result_loads_as_a_plain_dict():
    found, file = sw.per_example_grads(mlp(4, 3).double(), squares, *batch()), io.BytesIO()
    torch.save(found, file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=True), found)


# Work and memory, counted


def test_a_result_that_cannot_fit_is_refused_with_its_size(device):
    calls = []
    model = Net(lambda m, x: calls.append(x), a=nn.Linear(1024, 1024, bias=False)).to(device)
    inputs = torch.ones(1, 1024, device=device).expand(2**22, -1)
    with pytest.raises(MemoryError, match=r"take 16,400 GiB, and .*iB is free.*clipped_grad_sum"):
        sw.per_example_grads(model, squares, inputs, None)
    assert not calls


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr("stepwatch.measuring.memory.CONTAINER_LIMIT", tmp_path / "limit")
    (tmp_path / "limit").write_text("max\n")
    assert free_memory(torch.device("cpu")) > 2**20
    (tmp_path / "limit").write_text("1000\n")
    assert free_memory(torch.device("cpu")) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(256, 256), nn.PReLU()),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(256, 256)),
    ],
    ids=["vmap", "hooks"],
)
def test_gradients_that_must_be_built_are_built_in_chunks(make, monkeypatch):
    monkeypatch.setattr("stepwatch.techniques.per_example.methods.CHUNK_BYTES", {"cpu": 2**20})
    request = make(), squares, torch.randn(128, 256), torch.randn(128)
    clip(*request)
    assert peak_memory_of(lambda: clip(*request)) < 128 * 256 * 256 * 4 / 4


@pytest.mark.parametrize(
    ("make", "inputs", "extra_work"),
    [
        (lambda: mlp(784, 512, 512, 10), torch.randn(256, 784), 0.01),
        (SmallTransformer, torch.randint(1000, (16, 64)), 0.25),
    ],
)
def test_clipping_takes_little_more_work_and_memory_than_a_plain_step(make, inputs, extra_work):
    model, targets = make(), torch.randn(len(inputs))

    def cost(step):
        for _ in range(2):  # The first call probes.
            with FlopCounterMode(display=False) as counter:
                step()
        step()
        return counter.get_total_flops(), peak_memory_of(step)

    plain = cost(lambda: squares(model(inputs), targets).sum().backward() or model.zero_grad())
    ours = cost(lambda: clip(model, squares, inputs, targets))
    assert ours[0] <= (1 + extra_work) * plain[0]
    assert ours[1] <= 2 * plain[1]


def test_a_cpu_splits_a_batch_whose_activations_are_large(monkeypatch):
    monkeypatch.setattr("stepwatch.techniques.per_example.methods.CPU_ACTIVATION_BYTES", 50 * 4 * 8)
    calls = []
    model = counting(calls)
    assert_right(model, squares, *batch(size=130))
    for size, chunks in ((50, [50]), (130, [44, 44, 42])):
        calls.clear()
        clip(model, squares, *batch(size=size))
        assert calls == chunks


# What was proven on one batch must not mislead on the next


def by_a_slice(layer, x):
    cut = x[:, 0].argmin()
    return layer(torch.cat([x[cut:], x[:cut]])).roll(int(cut), 0)


def by_a_product(layer, x):
    dispatch = (x[:, :1] > x[:, 0]).sum(1, keepdim=True).eq(torch.arange(len(x))).to(x)
    return dispatch @ layer(dispatch.T @ x)


def by_a_lookup(layer, x):
    ranks = (x[:, :1] > x[:, 0]).sum(1)
    places = ranks.unsqueeze(1).eq(torch.arange(len(x))).long().argmax(0)
    return F.embedding(ranks, layer(F.embedding(places, x)))


def by_a_choice(layer, x):
    falling = x[0, 0] > x[-1, 0]
    hidden = layer(torch.where(falling, x.flip(0), x))
    return torch.where(falling, hidden.flip(0), hidden)


@pytest.mark.parametrize("route", [by_a_slice, by_a_product, by_a_lookup, by_a_choice])
def test_rows_that_only_a_later_batch_moves(route, monkeypatch):
    # Repeated rows would tie in these rankings, and the other probes are not what is tested.
    monkeypatch.setattr(
        "stepwatch.techniques.per_example.probes.model.check_independence", lambda _: True
    )
    model, (inputs, targets) = pair(lambda m, x: m.b(route(m.a, x).tanh())), batch()
    rising = inputs[inputs[:, 0].argsort()]
    assert clip(model, squares, rising, targets)[0].method == "hooks"
    expected = norms_of(one_by_one(model, squares, rising.flip(0), targets))
    torch.testing.assert_close(clip(model, squares, rising.flip(0), targets)[1], expected)


class Tagger(nn.Linear):
    def forward(self, x, y):
        return {"loss": F.cross_entropy(super().forward(x[y >= 0]), y[y >= 0])}


def test_an_own_loss_over_the_labelled_positions_alone():
    model = Tagger(3, 5).double()
    for counts in ([8, 8, 8, 8], [8, 2, 5, 1]):
        x, padding = torch.randn(4, 8, 3).double(), torch.arange(8) >= torch.tensor(counts)[:, None]
        y = torch.randint(5, (4, 8)).masked_fill(padding, -100)
        alone = [
            torch.autograd.grad(model(*example)["loss"], [*model.parameters()])
            for example in zip(x, y, strict=True)
        ]
        expected = torch.stack([torch.cat([w.flatten(), b]).norm() for w, b in alone])
        torch.testing.assert_close(clip(model, None, {"x": x, "y": y}, None)[1], expected)


def test_an_own_loss_that_would_count_an_example_twice_is_refused():
    class Summed(nn.Linear):
        def forward(self, x, y):
            logits = super().forward(x).squeeze()
            return {"loss": F.binary_cross_entropy_with_logits(logits, y, reduction="sum")}

    with pytest.raises(ValueError, match="its own loss grows with the batch"):
        clip(Summed(3, 1), None, {"x": torch.randn(4, 3), "y": torch.ones(4)}, None)


@pytest.mark.parametrize("extra", [[4, 2, 3, 1, 1, 2], {"mask": torch.ones(6, 4)}])
def test_a_value_for_each_example_that_cannot_be_split_is_refused(extra):
    inputs, targets = batch()
    with pytest.raises(ValueError, match=r"inputs\['extra'\] seems to have an entry for each"):
        clip(pair(lambda m, x, extra: m.a(x)), squares, {"x": inputs, "extra": extra}, targets)


@pytest.mark.parametrize(
    ("loss_of", "words"),
    [
        (lambda scores: scores, r"^The model's own loss has shape \(4, 2\)"),
        (lambda scores: scores.softmax(0)[:, 0], r"^The model's own loss, or its backward pass,"),
    ],
)
def test_a_loss_fn_of_none_is_never_blamed(loss_of, words):
    class WithLoss(nn.Linear):
        def forward(self, x):
            return {"loss": loss_of(super().forward(x))}

    with pytest.raises(ValueError, match=words):
        sw.clipped_grad_sum(WithLoss(3, 2), None, torch.randn(4, 3), max_norm=1)
