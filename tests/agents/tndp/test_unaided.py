"""TNDP with no aid: the arms' encoder and heads, `aids=False`, and Q-learning."""

import gymnasium as gym
import pytest
import torch

from bed_agents import TNDP
from bed_agents.tndp.parts import make_trainer
from bed_agents.tndp.presets import make_settings
from bed_agents.tndp.settings import aids_used
from bed_envs import BedError, Simulator, make_task
from bed_envs.support.seeding import normal, stream
from bed_eval import compare, exact_value

close = torch.testing.assert_close


@pytest.fixture
def agent():
    return TNDP("TNDPPolicy", gym.make("DecisionAL-v0", dim=2, n_candidates=30), seed=0, device="cpu")


@pytest.fixture
def state():
    return make_task("DecisionAL-v0", dim=2, n_candidates=30).sample(5, stream(0, "test")).state


def test_relabelling_the_arms_relabels_the_prediction_and_changes_no_choice(agent, state):
    columns = torch.tensor([0, 1, 4, 2, 5, 3])
    relabelled = state.but(history_x=state.history_x[..., columns], candidates=state.candidates[..., columns])
    before, after = (agent.policy.network.read(each)[1] for each in (state, relabelled))
    close(after.prediction.mean, before.prediction.mean[:, columns[2:] - 2])
    close((after.policy.logits, after.value.worth), (before.policy.logits, before.value.worth), atol=1e-3, rtol=1e-3)


def test_it_predicts_any_design_as_it_would_if_that_were_the_target(agent, state):
    elsewhere = state.but(context=normal(stream(0, "elsewhere"), 5, 2))
    targets = make_task("DecisionAL-v0", dim=2).utility.targets(elsewhere)
    close(agent.predictor(state, targets[:, [3, 1]]).mean, agent.predictor(elsewhere).mean[:, [3, 1]])


def test_an_untrained_policy_takes_the_nearest_open_row_of_an_arm(agent, state):
    state = state.but(action_mask=state.action_mask & (torch.arange(30) % 3 > 0))
    distance, arm = (
        (state.candidates[..., :2] - state.context[:, None]).norm(dim=2),
        state.candidates[..., 2:].argmax(2),
    )
    for problem, row in enumerate(agent.act(state)):
        rivals = state.action_mask[problem] & (arm[problem] == arm[problem, row])
        assert state.action_mask[problem, row] and distance[problem, row] == distance[problem, rivals].min()


@pytest.mark.parametrize("tries", [1, 3])
def test_running_sums_train_as_reading_every_state_afresh_does(tries):
    env, gradients = gym.make("DecisionALPriced-v0", horizon=4, n_candidates=20, price=(0.001, 0.01), budget=3), []
    for shares_history in (True, False):
        policy = TNDP("TNDPPolicy", env, seed=0, batch_size=6, n_minibatches=1, muon=False, tries=tries).policy
        policy.network.encoder.shares_history = shares_history
        trainer = make_trainer(env.unwrapped.task, policy.network, policy.optimizer, policy.settings)
        trainer.update(stream(0, "test"), 0.5, lambda _: True)
        gradients.append([each.grad for each in policy.parameters()])
    close(*gradients, atol=1e-4, rtol=1e-2)


def test_the_arms_estimator_has_the_mean_of_the_dug_under_the_true_posterior(agent):
    task = make_task("DecisionALPriced-v0", n_candidates=8, horizon=1, n_initial=16)
    simulator, head = Simulator(task, task.sample(6000, stream(0, "test"))), agent.policy.network.prediction_head
    before = simulator.belief.but(chance_best=task.utility.chances(simulator.belief))
    nearest = (simulator.state.candidates[..., 0] - simulator.state.context).abs().argmin(1)
    dug = simulator.step(nearest) + task.layout.price
    estimate = head.estimate_gain(before, simulator.belief.but(chance_best=task.utility.chances(simulator.belief)))
    assert estimate.mean() > 0.01 and abs((estimate - dug).mean()) < 3 * (estimate - dug).std() / 6000**0.5
    one_leads = before.chance_best.amax(1) > 0.6
    assert one_leads.sum() > 30 and estimate[one_leads].std() < 0.7 * dug[one_leads].std()


def test_its_decisions_start_at_chance_and_learn_from_raw_results():
    env = gym.make("DecisionAL-v0", n_candidates=40, horizon=4)
    agent = TNDP("TNDPPolicy", env, seed=0, batch_size=64, learning_rate=0.01)
    assert agent.card["aids"] == [] and compare(env, [agent], 300).curve("TNDP").mean[-1] < 0.5
    assert compare(env, [agent.learn(8000)], 300).curve("TNDP").mean[-1] > 0.7


def test_the_shipped_model_looks_ahead_and_its_myopic_twin_does_not():
    result = compare("DecisionALPriced-v0", ["tndp", "tndp-myopic"], 600, predictor="env")
    net = [result.values(name, "expected_utility") - 0.004 * result.values(name, "spent") for name in result.agents]
    assert result.estimate((net[0] - net[1])[:, -1]).low > 0.01


def test_every_task_trains_with_no_aid(env):
    agent = TNDP("TNDPPolicy", env, aids=False, seed=0, batch_size=2, device="cpu").learn(12)
    assert agent.card["aids"] == [] and not compare(env, [agent], 2).failures


def test_the_card_names_every_aid_that_was_used(tmp_path):
    agent = TNDP("TNDPPolicy", gym.make("Trial-v0", horizon=2), aids=True, batch_size=2).learn(4)
    agent.exact_labels = False
    agent.learn(4).save(tmp_path / "agent")
    assert TNDP.load(tmp_path / "agent").card["aids"] == ["exact_labels", "tries"]
    assert TNDP.pretrained("Search-v0").card["aids"] == ["hints"]
    assert TNDP.pretrained("DecisionAL-v0", dim=5).card["aids"] == ["gp_features"]


@pytest.mark.parametrize(
    ("settings", "tokens", "gp_features"),
    [
        ({}, "arms", False),
        ({"aids": True}, "paper", True),
        ({"gp_features": True}, "paper", True),
        ({"layers": 1}, "paper", True),
        ({"layers": 1, "aids": False}, "paper", False),
        ({"preset": "paper"}, "paper", False),
    ],
)
def test_settings_pick_the_encoder_of_a_choice_among_treatments(settings, tokens, gp_features):
    chosen = make_settings(make_task("DecisionAL-v0"), **settings)
    assert (chosen.tokens, chosen.gp_features) == (tokens, gp_features)


@pytest.mark.parametrize(
    ("env_id", "settings", "gp_features"),
    [
        ("DecisionALPriced-v0", {}, False),
        ("DecisionALPriced-v0", {"aids": True}, True),
        ("DecisionAL-v0", {"tokens": "arms"}, False),
        ("DecisionAL-v0", {"tokens": "arms", "aids": True}, True),
    ],
)
def test_the_arms_encoder_reads_the_gp_only_when_aided(env_id, settings, gp_features):
    chosen = make_settings(make_task(env_id), **settings)
    assert (chosen.tokens, chosen.gp_features) == ("arms", gp_features)


@pytest.mark.parametrize(
    ("env_id", "settings", "aids"),
    [
        ("Trial-v0", {}, []),
        ("Dosing-v0", {}, []),
        ("Trial-v0", {"exact_labels": False}, []),
        ("Trial-v0", {"tries": 2}, ["exact_labels", "tries"]),
        ("Diagnosis-v0", {}, ["exact_labels", "tries"]),
        ("Panels-v0", {}, ["exact_labels", "tries"]),
    ],
)
def test_aids_are_the_default_only_where_they_help(env_id, settings, aids):
    assert aids_used(vars(make_settings(make_task(env_id), **settings))) == aids


def test_the_arms_start_at_the_gp_s_belief_and_most_telling_row_in_any_number_of_columns(state):
    settings = {"tokens": "arms", "gp_features": True, "designs": False}
    task = make_task("DecisionAL-v0", dim=2, n_candidates=30)
    agent = TNDP("TNDPPolicy", gym.make("DecisionAL-v0"), seed=0, device="cpu", **settings).adopt(task)
    targets = task.utility.targets(state)
    ours, exact = agent.predictor(state, targets), task.predictor(state, targets)
    close((ours.mean, ours.var), (exact.mean, exact.var), atol=1e-4, rtol=1e-3)

    posterior, arms = task.predictor.fit(state), state.candidates[..., 2:].argmax(2)
    result = posterior.marginals(state.candidates)
    fall = posterior.covariance(targets, state.candidates).square() / (result.var + result.noise)[:, None]
    for problem, row in enumerate(agent.act(state)):
        arm = arms[problem, row]
        assert fall[problem, arm, row] > 0.999 * fall[problem, arm, arms[problem] == arm].max()


@pytest.mark.parametrize(
    ("env_id", "settings", "cause"),
    [
        ("Trial-v0", {"aids": False, "tries": 3}, "tries is an aid"),
        ("TopK-v0", {"aids": False, "gp_features": True}, "gp_features is an aid"),
        ("TopK-v0", {"aids": "none"}, "aids"),
        ("Dosing-v0", {"algo": "q"}, "needs a pool"),
        ("TopK-v0", {"tokens": "arms"}, "another head"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(env_id, settings, cause):
    with pytest.raises(BedError, match=cause):
        make_settings(make_task(env_id), **settings)


def test_q_learning_finds_a_plan_whose_first_test_gains_nothing():
    # Test 0 reads a subtype, and says which of tests 1 and 2 reads the marker. Test 3 reads it, but poorly.
    p_positive = [[0, 0, 1, 1], [0, 1, 0.5, 0.5], [0.5, 0.5, 0, 1], [0.2, 0.8, 0.2, 0.8]]
    env = gym.make("Diagnosis-v0", prior=[0.25] * 4, p_positive=p_positive, utility=[[1, 0], [0, 1]] * 2, horizon=2)
    agent = TNDP("TNDPPolicy", env, aids=False, seed=0, batch_size=128, width=32)
    assert agent.algo == "q" and exact_value(env, "edug") < 0.9
    assert exact_value(env, agent.learn(40_000)) == pytest.approx(1.0)


def test_reordering_a_panel_reorders_the_policy_and_changes_no_value():
    network = TNDP("TNDPPolicy", gym.make("Panels-v0"), seed=0, device="cpu").policy.network
    state, truth = make_task("Panels-v0").sample(3, stream(0, "test"))
    state, order = state.with_rows(torch.tensor([[2, 5]] * 3), truth.outcomes), torch.randperm(10)
    reordered = state.but(candidates=state.candidates[:, order], action_mask=state.action_mask[:, order])
    before, after = (network.read(each)[1] for each in (state, reordered))
    close((after.policy.logits, after.value.worth), (before.policy.logits[:, order], before.value.worth))


def test_it_learns_bayes_rule_on_panels_that_it_has_never_seen():
    task, agent = make_task("Panels-v0"), TNDP("TNDPPolicy", gym.make("Panels-v0"), aids=False, seed=0, width=16)
    state, truth = task.sample(300, stream(0, "test"))
    state = state.with_rows(torch.arange(3).expand(300, -1), truth.outcomes)
    exact = task.utility.believe(state, task.predictor).mean
    untrained = (agent.predictor(state).mean - exact).abs().mean()
    agent.batch_size, agent.learning_rate = 128, 0.02
    assert (agent.learn(15_000).predictor(state).mean - exact).abs().mean() < 0.04 < untrained / 3
