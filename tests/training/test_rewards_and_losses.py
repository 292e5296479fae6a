import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from gpro_data.core.records import Picture, Question
from gpro_data.models.generation import Trace
from gpro_data.training.config import PPOConfig, RewardConfig
from gpro_data.training.ppo import algorithm
from gpro_data.training.ppo.advantages import advantages_by_value, generalised_advantages, rank_group
from gpro_data.training.ppo.rewards import group_rewards
from gpro_data.training.ppo.rollouts import Rollout
from gpro_data.training.schedule import Sampler, learning_rate_scale
from gpro_data.training.warm_start import budget_penalty

CAP = 40


PRICED = RewardConfig(length_weight=0.2)


@st.composite
def rollouts(draw, correct=None, longest=CAP):
    length = draw(st.integers(1, longest))
    routes = draw(st.lists(st.lists(st.integers(0, 2), min_size=3, max_size=3), min_size=length, max_size=length))
    uncertainty = draw(st.lists(st.floats(0, 1), min_size=length, max_size=length))
    trace = Trace(None, torch.tensor(uncertainty), torch.tensor(routes), None)
    return Rollout(None, 1, [0] * length, trace, draw(st.booleans()) if correct is None else correct, False)


def padded(rollout, padding, **changes):
    both = {
        name: torch.cat([getattr(each.trace, name) for each in (rollout, padding)])
        for name in ("routes", "uncertainty")
    }
    return replace(rollout, tokens=rollout.tokens + padding.tokens, trace=replace(rollout.trace, **both), **changes)


def ranked(group, config=PRICED):
    return rank_group(group, group_rewards(group, CAP, config))


@given(rollouts())
def test_the_reward_is_equations_4_to_6_divided_by_the_cap(rollout):
    cost = calibration = 0.0
    for token_routes, value in zip(rollout.trace.routes.tolist(), rollout.trace.uncertainty.tolist(), strict=True):
        for route in token_routes:
            cost -= [0, 1.5, 2][route] / len(token_routes) / CAP
        calibration -= (value if rollout.correct else 1 - value) / CAP
    (earned,) = group_rewards([rollout], CAP, RewardConfig(perception_cost=1.5, reasoning_cost=2))
    expected = (cost, calibration, rollout.correct + 0.1 * cost + 0.2 * calibration)
    assert (earned.cost, earned.calibration, earned.total) == pytest.approx(expected, abs=1e-5)


@given(rollouts(True), rollouts(False), *[st.floats(0, 0.33)] * 3)
def test_a_right_answer_always_outranks_a_wrong_one(right, wrong, cost, calibration, length):
    config = RewardConfig(cost_weight=cost, calibration_weight=calibration, length_weight=length)
    first, second = group_rewards([right, wrong], CAP, config)
    assert first.total > second.total


@given(
    rollouts(longest=CAP // 2), rollouts(longest=CAP // 2), st.lists(rollouts(), max_size=3), st.sampled_from([0, 0.2])
)
def test_padding_never_pays_and_neither_does_running_into_the_cap(rollout, padding, others, length_weight):
    longer, cut_off = padded(rollout, padding), padded(rollout, padding, truncated=True)
    plain, *worse = group_rewards([rollout, longer, cut_off, *others], CAP, RewardConfig(length_weight=length_weight))[
        :3
    ]
    assert all(each.total <= plain.total + 1e-6 for each in worse) and worse[1].task == 0
    if rollout.correct and length_weight:
        assert worse[0].total < plain.total


def test_weights_that_could_let_a_wrong_answer_win_are_refused():
    for weights in ({"cost_weight": 0.3, "reasoning_cost": 3}, {"length_weight": 0.7}):
        with pytest.raises(ValidationError, match="outrank"):
            RewardConfig(**weights)


@given(st.lists(rollouts(), min_size=2, max_size=8))
def test_beside_a_wrong_answer_no_right_one_is_discouraged_and_all_wrong_groups_teach_nothing(group):
    group, right = ranked(group), sum(each.correct for each in group)
    values = torch.linspace(-1, 2, sum(len(each.tokens) for each in group))
    by_value = advantages_by_value(group, values, PPOConfig())[0].split([len(each.tokens) for each in group])
    for rollout, tokens in zip(group, by_value, strict=True):
        low, high = min(rollout.advantage, tokens.min()), max(rollout.advantage, tokens.max())
        assert (low >= 0 or right == len(group)) if rollout.correct else high <= 0
        assert right or low == high == 0


def test_the_one_long_answer_among_short_right_ones_is_discouraged_only_if_none_is_wrong():
    short, long, wrong = (
        Rollout(None, 1, [0] * n, None, right, False) for n, right in ((1, True), (40, True), (1, False))
    )
    assert ranked([long, *[short] * 7])[0].advantage == pytest.approx(-0.2 * 39 / 40 * 7 / 8)
    assert ranked([long, *[short] * 6, wrong])[0].advantage == 0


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


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=30),
    st.integers(1, 9),
    st.integers(0, 99),
)
def test_each_epoch_visits_every_row_once(pairs, batch_size, seed):
    questions = [Question(str(text), ("1",), (), (Picture(str(image), bytes),) * bool(image)) for text, image in pairs]
    sampler, rows = Sampler(questions, batch_size, seed), len(questions)
    visits = [row for step in range(2 * rows) for row in sampler.batch(step)]
    assert sorted(visits[:rows]) == sorted(visits[rows : 2 * rows]) == list(range(rows))


def test_a_batch_holds_whole_images_questions_and_copies_of_a_row_go_apart():
    questions = [Question(str(n % 4), ("1",), (), (Picture(str(n // 4), bytes),)) for n in range(200)] * 2
    batches = [[questions[row] for row in Sampler(questions, 8, 0).batch(step)] for step in range(50)]
    assert all(len({question.pictures for question in batch}) <= 2 for batch in batches)
    assert sum(len(set(batch)) == 8 for batch in batches) > 45


@given(st.integers(1, 300))
def test_no_step_has_a_zero_learning_rate(steps):
    assert all(0 < learning_rate_scale(step, steps) <= 1 for step in range(steps))
