"""The machinery behind `edug`, `binoculars` and `lookahead`.

Choosing a design:
    `acquisition`: the one-step value of designs, which is their expected Decision Utility Gain less their charges.
    `fantasies`: imagined continuations of a study, on which every deeper search runs.
    `beam_search` and `batch_acquisition`: the best non-adaptive batch, for BINOCULARS.
    `search`: the best adaptive plan, by the Bellman equation (`tree`) or by `rollout` of base `policies`.
    `openings`: first steps that no base policy would take, found by `complements` and `unlocking`.

Studies as they are run:
    `schedule` and `scheduled_futures`: any posterior under pending designs, late results and subjects who differ.
    `batches`: several designs that are chosen together.
    `counts`: the exact search for both, where designs and results are few.

Deciding whether to go on:
    `plans`: what can be valued. `horizon_plans` and `particle_plans` make them.
    `appraisal`: picks one plan, and values it on draws that did not pick it.
    `break_even` and `noise_check`: keep the particles' own error from passing for a gain, or from hiding one.
    `stopping`: stops where no plan is worth more than deciding now.

Words: a design's *charges* are price x cost plus its expected harm. A plan's *worth* is its expected gain over deciding
now, less its charges. A *world* is one draw of the truth. *Picks* are positions in a shortlist.

Shapes: B problems, W fantasy paths of each, P shortlisted designs of D columns, Z results of a design, S draws.
"""
