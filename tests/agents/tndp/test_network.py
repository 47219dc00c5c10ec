from dataclasses import replace

import gymnasium as gym
import pytest
import torch
from torch import nn

from bed_agents import TNDP
from bed_agents.tndp.encoders.attention import Attention
from bed_agents.tndp.parts import make_trainer
from bed_agents.tndp.settings import Architecture
from bed_envs import Problem, make_task
from bed_envs.support.seeding import normal, stream
from bed_train.bench.training import dense_pass

close = torch.testing.assert_close


@pytest.mark.parametrize("norm_first", [True, False])
def test_equal_to_the_stock_encoder_under_the_dense_mask(norm_first):
    torch.manual_seed(0)
    ours = Attention(Architecture(width=32, layers=3, heads=8, feedforward=64, norm_first=norm_first)).double()
    layer = nn.TransformerEncoderLayer(32, 8, 64, 0.0, batch_first=True, norm_first=norm_first)
    stock = nn.TransformerEncoder(
        layer, 3, nn.LayerNorm(32) if norm_first else None, enable_nested_tensor=False
    ).double()
    for parameter in ours.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    stock.load_state_dict(ours.state_dict())
    tokens, weights = torch.randn(2, 2, 12, 32).double()
    visible = torch.tensor([[1, 1, 0, 1, 1], [1, 0, 0, 0, 0]]).bool()
    allowed = torch.tensor(
        [[[i == j or (j < 5 and bool(visible[b, j])) for j in range(12)] for i in range(12)] for b in range(2)]
    )
    real = torch.cat([visible, torch.ones(2, 7).bool()], 1)
    expected, got = stock(tokens, mask=~allowed.repeat_interleave(8, 0))[real], ours.linear_pass(tokens, visible)[real]
    close(got, expected)
    close(dense_pass(ours, tokens, visible)[real], expected)
    for output in (expected, got):
        (output * weights[real]).sum().backward()
    close([p.grad for p in ours.parameters()], [p.grad for p in stock.parameters()])


@pytest.fixture(params=[{"gp_features": True}, {"preset": "paper"}, {"gp_features": False}], ids=str)
def network(request):
    network = TNDP("TNDPPolicy", gym.make("DecisionAL-v0"), seed=0, device="cpu", **request.param).policy.network
    for head in (network.policy_head.mlp, network.prediction_head.mlp):  # these start at zero under gp_features
        head[-1].weight.data += 0.1 * normal(stream(0, "test"), *head[-1].weight.shape)
    return network.eval()


@pytest.fixture
def state():
    return make_task("DecisionAL-v0", n_candidates=20).sample(3, stream(0, "test")).state


def read(network, state):
    return plain(network.read(state)[1])


def plain(outputs):
    return outputs.prediction.mean, outputs.prediction.var, outputs.policy.logits, outputs.value.worth


def test_the_order_and_padding_of_the_history_do_not_matter(network, state):
    padded, order = state.padded(14), torch.randperm(14, generator=stream(0, "test"))
    shuffled = replace(state, **{name: value[:, order] for name, value in vars(padded).items() if "history" in name})
    close(read(network, shuffled), read(network, state), atol=1e-4, rtol=1e-4)


def test_one_candidate_never_affects_another(network, state):
    others = state.candidates.clone()
    others[:, 5:, 0] += 1
    before, after = (
        read(network, state),
        read(network, replace(state, candidates=others[:, :12], action_mask=state.action_mask[:, :12])),
    )
    close([part[:, :5] for part in after[:3]], [part[:, :5] for part in before[:3]], atol=1e-4, rtol=1e-4)
    assert (after[0][:, 5:] != before[0][:, 5:12]).any()


def test_an_empty_history_works(network):
    state = make_task("DecisionAL-v0", n_initial=0).sample(2, stream(0, "test")).state
    with torch.no_grad():
        assert all(part.isfinite().all() for each in (state, state.padded(4)) for part in read(network, each))


def test_a_large_pool_in_chunks_equals_one_pass(network):
    state = make_task("DecisionAL-v0", n_candidates=7000).sample(1, stream(0, "test")).state
    with torch.no_grad():
        close(
            read(network, state),
            plain(network(network.encoder.read(state, state.candidates[:, :0]))),
            atol=1e-4,
            rtol=1e-4,
        )


@pytest.mark.parametrize("name", ["DecisionAL-v0", "TopKMixed-v0"])
def test_no_hidden_outcome_reaches_the_policy(name, monkeypatch):
    env = gym.make(name, horizon=3)
    task, policy = env.unwrapped.task, TNDP("TNDPPolicy", env, seed=0, device="cpu").policy
    state, truth = task.sample_training(4, stream(0, "test"), 30)

    def collect(truth):
        monkeypatch.setattr(task, "sample_training", lambda *_: Problem(state, truth))
        trainer = make_trainer(task, policy.network, policy.optimizer, policy.settings)
        return trainer.collect(stream(1, "test"), 0.9, lambda _: True)

    first = collect(truth)
    unseen = first.inputs[-1].available
    second = collect(replace(truth, outcomes=truth.outcomes + 9 * unseen, values=-truth.values))
    close([vars(each) for each in first.inputs], [vars(each) for each in second.inputs], atol=0, rtol=0)
    assert not torch.equal(first.labels.values, second.labels.values)
