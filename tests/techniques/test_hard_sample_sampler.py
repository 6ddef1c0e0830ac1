import math
import os

import pytest
import torch

import stepwatch as sw
from stepwatch.teaching.ranks import run_on_ranks
from stepwatch.techniques.mining import sampler as module


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def shares(sampler, batches=500):
    drawn = torch.cat([sampler.sample()[0] for _ in range(batches)])
    return (drawn.bincount(minlength=sampler.size) / len(drawn)).tolist()


def test_it_starts_out_even_with_weights_of_one(device):
    sampler = sw.HardSampleSampler(10, 4, device=device)
    indices, weights = sampler.sample()
    assert (indices.dtype, indices.device.type) == (torch.int64, device.type)
    assert weights.tolist() == pytest.approx([1] * 4)
    assert shares(sampler) == pytest.approx([0.1] * 10, abs=0.02)


def test_chances_follow_the_scores_above_a_floor(device):
    sampler = sw.HardSampleSampler(4, 16, floor=0.2).to(device)
    sampler.update(torch.arange(4), torch.tensor([0, 1, -3, 0.0]))
    assert shares(sampler) == pytest.approx([0.05, 0.25, 0.65, 0.05], abs=0.01)
    assert sampler.sample()[1].max() <= 5.001


@pytest.mark.parametrize("size", [50, 2 * module.LARGE])
def test_the_weighted_mean_is_unbiased_while_the_scores_change(size, device):
    values = torch.rand(size, device=device) ** 4
    sampler, means = sw.HardSampleSampler(size, 64, device=device), []
    sampler.update(torch.arange(size), values)
    for _ in range(600):
        indices, weights = sampler.sample()
        means.append((weights * values[indices]).mean())
        sampler.update(indices, values[indices] * torch.rand(64, device=device))
    assert torch.stack(means).mean().item() == pytest.approx(values.mean().item(), rel=0.02)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_unseen_and_broken_scores_count_as_the_hardest(bad):
    sampler = sw.HardSampleSampler(4, 16, floor=1e-6)
    sampler.update([0, 1, 2], [1e-5, 3e-5, bad])
    assert shares(sampler) == pytest.approx([0.1, 0.3, 0.3, 0.3], abs=0.01)


def test_scores_of_zero_give_even_draws():
    sampler = sw.HardSampleSampler(4, 8)
    sampler.update(torch.arange(4), torch.zeros(4, 1, dtype=torch.half, requires_grad=True))
    assert shares(sampler) == pytest.approx([0.25] * 4, abs=0.01)
    assert not sampler.scores.requires_grad


def test_a_batch_does_not_fall_into_step_with_periodic_data():
    indices, _ = sw.HardSampleSampler(64 * 64, 64).sample()
    assert len(set((indices % 64).tolist())) > 20  # columns of an image


def test_a_large_dataset_is_not_summed_at_every_step(monkeypatch):
    built = []
    real = module.Proportional
    monkeypatch.setattr(module, "Proportional", lambda scores: built.append(1) or real(scores))
    sampler = sw.HardSampleSampler(2**16, 256)
    for _ in range(256):
        indices, weights = sampler.sample()
        sampler.update(indices, weights)
    assert len(built) == module.REFRESHES


def test_the_last_of_very_many_examples_can_be_drawn():
    size = 2**24 + 1000
    sampler = sw.HardSampleSampler(size, 2**16)
    indices, weights = sampler.sample()
    assert size - 600 < indices.max() < size
    assert weights.mean().item() == pytest.approx(1, rel=1e-3)


def test_there_is_no_host_sync(device):
    sampler = sw.HardSampleSampler(100, 8, device=device)
    assert sw.find_syncs(lambda: sampler.update(*sampler.sample()), device=device) == []


def test_the_scores_survive_a_checkpoint_with_its_version():
    old, new = (sw.HardSampleSampler(2 * module.LARGE, 10) for _ in range(2))
    old.update(torch.arange(old.size), torch.arange(old.size) == 7)
    new.sample()
    new.load_state_dict(state := old.state_dict())
    assert (new.sample()[0] == 7).sum() >= 8
    assert state._metadata[""]["version"] == 2


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((0, 4), {}, "size"),
        (([1, 2], 4), {}, "size"),
        ((4, 2.0), {}, "batch_size"),
        ((4, 2), {"floor": 0}, "never be seen again"),
    ],
)
def test_bad_arguments(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        sw.HardSampleSampler(*arguments, **options)


def test_a_bad_update_changes_nothing():
    sampler = sw.HardSampleSampler(10, 4)
    indices, weights = sampler.sample()
    with pytest.raises(ValueError, match="reduction='none'"):
        sampler.update(indices, weights.mean())
    with pytest.raises(TypeError, match="whole numbers"):
        sampler.update(weights, indices)
    assert sampler.scores.isinf().all()


@pytest.mark.parametrize("cast", ["half", "bfloat16", "double"])
def test_casting_the_model_around_it_changes_nothing(cast):
    sampler = sw.HardSampleSampler(1000, 10)
    getattr(torch.nn.Sequential(sampler), cast)()
    indices, weights = sampler.sample()
    assert (indices // 100).tolist() == list(range(10))
    assert weights.tolist() == pytest.approx([1] * 10)


def scores_under_ddp():
    torch.distributed.init_process_group(
        "gloo", os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=2
    )
    model = torch.nn.Linear(1, 1)
    model.sampler = sw.HardSampleSampler(2, 1)
    model.sampler.update(torch.arange(2), torch.full((2,), 1.0 + torch.distributed.get_rank()))
    torch.nn.parallel.DistributedDataParallel(model)(torch.ones(1))
    return model.sampler.scores.tolist()


@pytest.mark.integration
def test_each_rank_keeps_its_own_scores():
    assert run_on_ranks(scores_under_ddp, 2) == [[1, 1], [2, 2]]


@pytest.mark.parametrize("size", [100, 50_000])
def test_a_resumed_sampler_draws_the_same_batches(size):
    def train(sampler, steps):
        torch.manual_seed(1)
        for _ in range(steps):
            indices, weights = sampler.sample()
            sampler.update(indices, torch.rand(len(indices)))
        return indices.tolist(), weights.tolist()

    first, second = (sw.HardSampleSampler(size, 64) for _ in range(2))
    train(first, 30)
    train(second, 3)
    second.load_state_dict(first.state_dict())
    for steps in (1, 30):
        assert train(second, steps) == train(first, steps)


@pytest.mark.parametrize("workers", [0, 1])
def test_its_loader_gives_batches_with_their_indices_and_weights(workers):
    sampler = sw.HardSampleSampler(400, 100)
    sampler.update(torch.arange(400), torch.arange(400.0))
    loader = sampler.loader([{"x": 2 * row} for row in range(400)], num_workers=workers)
    batches = list(loader)
    assert len(loader) == len(batches) == 4
    for batch, indices, weights in batches:
        assert (torch.equal(batch["x"], 2 * indices), indices.float().mean() > 240) == (True, True)
        assert (weights * indices).mean().item() == pytest.approx(199.5, rel=0.05)


def test_the_wrong_ways_to_load_are_explained():
    sampler = sw.HardSampleSampler(4, 2)
    with pytest.raises(TypeError, match=r"sampler\.loader\(dataset\)"):
        list(torch.utils.data.DataLoader(range(4), batch_sampler=sampler))
    with pytest.raises(TypeError, match="leave out shuffle"):
        sampler.loader(range(4), shuffle=True)
    with pytest.raises(ValueError, match="has 5 examples, and the sampler 4"):
        sampler.loader(range(5))
