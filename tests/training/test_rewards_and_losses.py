import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from gpro_data.training.config import RewardConfig
from gpro_data.training.ppo import algorithm
from gpro_data.training.ppo.advantages import generalised_advantages, group_advantages
from gpro_data.training.ppo.rewards import reward
from gpro_data.training.trainer import batch_at, learning_rate_scale
from gpro_data.training.warm_start import budget_penalty

CAP = 40


@st.composite
def responses(draw):
    length = draw(st.integers(1, CAP))
    routes = draw(st.lists(st.lists(st.integers(0, 2), min_size=3, max_size=3), min_size=length, max_size=length))
    uncertainty = draw(st.lists(st.floats(0, 1), min_size=length, max_size=length))
    return torch.tensor(routes), torch.tensor(uncertainty)


@given(responses(), st.booleans())
def test_the_reward_is_equations_4_to_6_normalised(response, correct):
    routes, uncertainty = response
    cost = calibration = 0.0
    for token_routes, value in zip(routes.tolist(), uncertainty.tolist(), strict=True):
        for route in token_routes:
            cost -= [0, 1.5, 2][route] / len(token_routes) / CAP
        calibration -= (value if correct else 1 - value) / len(routes)
    earned = reward(correct, routes, uncertainty, CAP, RewardConfig(perception_cost=1.5, reasoning_cost=2))
    assert earned == pytest.approx(
        (float(correct), cost, calibration, correct + 0.1 * cost + 0.2 * calibration), abs=1e-5
    )


@given(responses(), responses(), st.floats(0, 0.49), st.floats(0, 0.49))
def test_a_right_answer_always_outranks_a_wrong_one(right, wrong, cost_weight, calibration_weight):
    config = RewardConfig(cost_weight=cost_weight, calibration_weight=calibration_weight)
    assert reward(True, *right, CAP, config).total > reward(False, *wrong, CAP, config).total


def test_weights_that_could_let_a_wrong_answer_win_are_refused():
    with pytest.raises(ValidationError, match="outrank"):
        RewardConfig(cost_weight=0.3, reasoning_cost=3)


def test_advantages_are_centred_and_all_wrong_groups_get_none():
    totals = torch.tensor([[0.9, -0.1, -0.2], [-0.1, -0.2, -0.3]])
    expected = torch.tensor([[0.7, -0.3, -0.4], [0, 0, 0]])
    torch.testing.assert_close(group_advantages(totals, totals > 0), expected)


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=12), st.floats(-1, 1), st.floats(0.1, 1), st.floats(0, 1))
def test_gae_matches_its_definition(values, total, discount, smoothing):
    rewards, after = [0] * (len(values) - 1) + [total], [*values[1:], 0]
    errors = [earned + discount * later - value for earned, later, value in zip(rewards, after, values, strict=True)]
    expected = [sum((discount * smoothing) ** gap * e for gap, e in enumerate(errors[t:])) for t in range(len(values))]
    advantages = generalised_advantages(total, torch.tensor(values), discount, smoothing)
    assert advantages.tolist() == pytest.approx(expected, abs=1e-5)


@given(st.floats(-3, 0), st.floats(-3, 0), st.floats(-2, 2))
def test_the_clipped_loss_matches_its_definition(new, old, advantage):
    ratio = math.exp(new - old)
    expected = -min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage)
    loss = algorithm.clipped_policy_loss(*map(torch.tensor, (new, old, advantage)), clip=0.2)
    assert float(loss) == pytest.approx(expected, abs=1e-4)


def test_the_sampled_kl_averages_to_the_exact_one():
    torch.manual_seed(0)
    policy, reference = torch.randn(2, 5, 3).log_softmax(-1)
    by_loop = [
        sum(math.exp(p) * (p - q) for p, q in zip(ps, qs, strict=True))
        for ps, qs in zip(policy.tolist(), reference.tolist(), strict=True)
    ]
    assert algorithm.entropy(policy).tolist() == pytest.approx(
        [-sum(math.exp(p) * p for p in ps) for ps in policy.tolist()]
    )
    assert algorithm.exact_kl(policy, reference).tolist() == pytest.approx(by_loop, abs=1e-5)
    assert (policy.exp() * algorithm.sampled_kl(policy, reference)).sum(-1).tolist() == pytest.approx(by_loop, abs=1e-5)


def test_the_budget_holds_only_a_rows_average():
    decided = torch.tensor([[[1.0, 0, 0]], [[0, 1.0, 0]], [[0, 0, 1.0]]]).clamp(min=1e-9).log()
    budgets = torch.tensor([[0.5, 0.5, 0], [0.5, 0.5, 0]])
    on_budget, off_budget = budget_penalty(decided, [2, 1], budgets).tolist()
    assert on_budget == pytest.approx(0, abs=1e-6)
    assert off_budget > 1


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 99))
def test_each_epoch_visits_every_row_once(rows, batch_size, seed):
    visits = [row for step in range(2 * rows) for row in batch_at(step, rows, batch_size, seed)]
    assert sorted(visits[:rows]) == sorted(visits[rows : 2 * rows]) == list(range(rows))


@given(st.integers(1, 300))
def test_no_step_has_a_zero_learning_rate(steps):
    assert all(0 < learning_rate_scale(step, steps) <= 1 for step in range(steps))
