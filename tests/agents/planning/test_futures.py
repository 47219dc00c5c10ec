"""Each fast posterior against the general one, which calls the predictor on imagined states."""

from dataclasses import replace

import pytest
import torch

from bed_agents.planning.acquisition import Acquisition
from bed_agents.planning.hints import hints
from bed_envs import Simulator, make_task
from bed_envs.core.batch import take
from bed_envs.core.futures import Futures, Shortlist
from bed_envs.predictors.gaussian.futures import TopKFutures
from bed_envs.predictors.refitted import RefittedFutures
from bed_envs.support.seeding import stream

close = torch.testing.assert_close


def midway(task, size=3):
    simulator = Simulator(task, task.sample(size, stream(0, "test")))
    simulator.step(simulator.state.action_mask.byte().argmax(1))
    return simulator.state


def open_rows(state, count):
    return Shortlist.of_rows(state, state.action_mask.byte().argsort(dim=1, descending=True, stable=True)[:, :count])


@pytest.mark.parametrize("env_id", ["Trial-v0", "Diagnosis-v0", "Panels-v0", "Exam-v0", "Workup-v0"])
def test_taking_a_result_in_equals_asking_the_predictor_again(env_id):
    task = make_task(env_id)
    state = midway(task)
    shortlist, picks = open_rows(state, 2), torch.ones(3, 1, dtype=torch.long)
    fast = Acquisition.of(task).futures(state, shortlist)
    general = RefittedFutures.of(task.utility, task.predictor, state, shortlist, task.layout.repeats)
    outcomes, chances = fast.results(picks)
    after = torch.stack([general.told(picks, each).value() for each in outcomes.unbind(2)], 2)
    close(fast.gains()[..., 1].double(), (chances * after).sum(2) - general.value(), atol=1e-6, rtol=0)
    told = fast.told(picks, outcomes[..., 0])
    close(told.gains(), Futures.gains(told), atol=1e-6, rtol=0)


def test_paired_results_equal_the_full_covariance():
    task = make_task("Screening-v0", n_candidates=8)
    state = midway(task)
    paired = Acquisition.of(task).futures(state, open_rows(state, 9))
    full = paired.cov[..., 0].diag_embed().scatter_add(3, paired.partner[:, None, :, None], paired.cov[..., 1:])
    dense = TopKFutures.of(paired.shortlist, paired.mean[:, 0], full[:, 0], paired.best[:, 0], paired.counts)
    worlds = paired.worlds(4096).world[0]
    close(worlds.T.cov(), full[0, 0], atol=0.02 * full[0].max().item(), rtol=0)
    for place in (8, 3):
        picks = torch.full((3, 1), place)
        outcomes = dense.draw(picks, torch.full((3, 1), 0.9))
        paired, dense = paired.told(picks, outcomes), dense.told(picks, outcomes)
        for method in ("value", "gains", "informativeness"):
            close(getattr(paired, method)(), getattr(dense, method)(), atol=1e-4, rtol=1e-6)


def test_a_rank_one_update_equals_a_refit():
    task = make_task("DecisionAL-v0", n_candidates=12)
    task.predictor = replace(task.predictor, draws=1, keep=1)
    state = midway(task)
    shortlist, picks, outcomes = (
        open_rows(state, 4),
        torch.tensor([[0], [1], [3]]),
        torch.tensor([[0.3], [-1.0], [0.0]]),
    )
    general = RefittedFutures.of(task.utility, task.predictor, state, shortlist, False)
    fast = Acquisition.of(task).futures(state, shortlist)
    close(fast.told(picks, outcomes).value(), general.told(picks, outcomes).value(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("env_id", ["Trial-v0", "Exam-v0", "Screening-v0", "Search-v0"])
def test_hints_list_open_rows_with_the_myopic_best_and_the_predictors_mean(env_id):
    task = make_task(env_id)
    state = midway(task)
    few, every = hints(task, state, 4), hints(task, state[:1], 128)
    assert state.action_mask.gather(1, few.rows).all() and (few.informativeness >= 0).all()
    close(few.gain[:1].amax(), (every.gain * state.action_mask[:1].gather(1, every.rows)).amax())
    close(few.mean, take(task.predictor(state, state.candidates).mean, few.rows).float(), atol=1e-5, rtol=1e-5)


def test_fantasy_paths_value_a_choice_of_arms_as_float64_does_even_far_from_zero():
    task = make_task("DecisionAL-v0", n_candidates=12, noise=1)
    state = midway(task)
    paths = Acquisition.of(task).futures(state, open_rows(state, 4)).worlds(8)
    picks = torch.zeros(3, 8, dtype=torch.long)
    paths = paths.told(picks, paths.draw(picks, torch.linspace(0.1, 0.9, 8).expand(3, 8)))
    exact, shifted = replace(paths, compares_arms=False), replace(paths, mean=paths.mean + 1e6)
    assert paths.compares_arms and exact.gains().max() > 1e-3
    for method in ("value", "gains"):
        close(getattr(shifted, method)(), getattr(exact, method)(), atol=1e-6, rtol=0)
