"""Collecting episodes with costs for a `Planner`, rewarded under the task's own posterior."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_agents.tndp.model.inputs import Inputs
from bed_agents.tndp.model.planner import OutlookFeaturiser
from bed_agents.tndp.training.rollout import Collector, Labels, Rollout, Transition
from bed_envs.core.simulator import Simulator


class PlanningCollector(Collector):
    """On a CPU it skips the episodes that have ended. Elsewhere finding them would be a wait, so it masks them."""

    featuriser: OutlookFeaturiser
    skips_ended = True

    @torch.no_grad()
    def episodes(self, rng: torch.Generator, myopic: bool, on_step: Callable[[], bool]) -> Rollout | None:
        """One episode for each problem of a new batch, or None if `on_step` stops it."""
        size, price = self.settings.batch_size, self.task.layout.price or 0.0
        problem = self._draw(size, rng)
        simulator, unit = Simulator(self.task, problem), self._reward_unit(problem)
        skips = self.skips_ended and rng.device.type == "cpu" and not self.settings.compile
        inputs, labels, values, signals, rewards, costs = [], [], [], [], [], []
        for _ in range(self.horizon):
            playing = ~simulator.ended
            live = playing.nonzero()[:, 0] if skips else torch.arange(size, device=rng.device)
            if not len(live):
                break
            state = simulator.state[live]
            outlook, seen = self.featuriser.look(state)
            outputs = self.network(seen)
            label = self._choose(rng, outputs, _blank(state.action_mask.gather(1, outlook.rows)), playing[live])
            chosen = label.action[:, None]
            rows = pad(outlook.rows, (0, 1), value=state.action_mask.shape[1]).gather(1, chosen)[:, 0]
            action = _spread(rows, live, size)
            rewards.append(simulator.step(action))
            costs.append(simulator.cost.float())
            signal = rewards[-1] / unit
            if self.settings.expected_rewards:
                net_gain = (outlook.gain - price * state.costs.gather(1, outlook.rows)) / outlook.worth
                signal = _spread(pad(net_gain, (0, 1)).gather(1, chosen)[:, 0] * label.acted, live, size)
            signals.append(signal)
            values.append(_spread(outputs.value * label.acted, live, size))
            inputs.append(seen.map(lambda part, live=live: _spread(part, live, size)))  # type: ignore[misc]
            labels.append(label.map(lambda part, live=live: _spread(part, live, size)))  # type: ignore[misc]
            self.latest = Transition(action, rewards[-1], simulator)
            if not on_step():
                return None
        # Time is counted in cost, or gamma would count against a run of cheap steps.
        lengths = (torch.stack(costs) / problem.state.costs.amax(1).clamp_min(1e-30)).clamp_min(1e-3)
        labels = self._credit(labels, torch.stack(signals), torch.stack(values), myopic, lengths)
        if skips:
            inputs, labels = _without_ended(rng, inputs, labels)
        return Rollout(inputs, labels, self._figures(simulator, torch.stack(rewards)))

    def random_histories(self, rng: torch.Generator) -> Rollout:
        """There is no prediction head to warm up, so these are whole episodes too."""
        rollout = self.episodes(rng, False, lambda: True)
        assert rollout is not None
        return rollout


def _blank(available: Tensor) -> Labels:
    """Labels with nothing to predict, and no action yet."""
    none, zero = available[:, :0].float(), torch.zeros_like(available[:, 0], dtype=torch.float32)
    return Labels(none, none, none, available, none, zero, zero.long(), zero, zero, zero)


def _spread(values: Tensor, rows: Tensor, size: int) -> Tensor:
    """`values` at `rows` of a batch of `size`, and zeros elsewhere."""
    return values.new_zeros(size, *values.shape[1:]).index_put_((rows,), values)


def _without_ended(
    rng: torch.Generator, inputs: list[Inputs], labels: list[Labels]
) -> tuple[list[Inputs], list[Labels]]:
    """The states that were acted in, shuffled into as few batches of the same size as hold them."""
    size, all_inputs, all_labels = len(labels[0]), Inputs.cat(inputs), Labels.cat(labels)
    batches = -(-int(all_labels.acted.sum()) // size)
    order = (all_labels.acted + torch.rand(len(all_labels), generator=rng, device=rng.device) / 2).topk(batches * size)
    parts = order.indices.split(size)
    return [all_inputs[part] for part in parts], [all_labels[part] for part in parts]
