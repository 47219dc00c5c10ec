import torch

from bed_envs import make_task
from bed_envs.support.seeding import stream


def distances(problem):
    state = problem.state
    return (state.candidates[..., 0] - state.context).abs().sort(1).values


def test_a_small_training_pool_reaches_as_near_to_the_patient_as_the_whole_pool():
    task = make_task("DecisionAL-v0")
    whole = distances(task.sample(400, stream(0, "test"))).median(0).values
    small = distances(task.sample_training(400, stream(1, "test"), 40)).median(0).values
    assert len(small) == 40 and (small.diff() > 0).all()
    assert small[0] < 1.3 * whole[0]  # a uniform sample's nearest row would be 7.5 times as far
    assert small[-1] > whole[200]


def test_a_training_pool_of_the_whole_size_is_the_task_itself():
    task = make_task("DecisionAL-v0", n_candidates=30)
    ours, theirs = task.sample_training(3, stream(0, "test"), 40), task.sample(3, stream(0, "test"))
    assert torch.equal(ours.state.candidates, theirs.state.candidates)
