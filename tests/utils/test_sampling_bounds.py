import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import hypergeom

from corpuscle.utils.sampling_bounds import compute_relevant_bounds, compute_round_risk, compute_sample_size


@given(st.integers(1, 40), st.data())
def test_bounds_exclude_true_count_with_probability_at_most_risk(population, data):
    relevant, sampled = data.draw(st.integers(0, population)), data.draw(st.integers(1, min(population, 12)))
    outcomes = range(max(0, sampled - (population - relevant)), min(sampled, relevant) + 1)
    probabilities = {
        compute_relevant_bounds(population, sampled, outcome, 0.05): hypergeom.pmf(
            outcome, population, relevant, sampled
        )
        for outcome in outcomes
    }
    assert sum(probability for (_, upper), probability in probabilities.items() if upper < relevant) <= 0.05 + 1e-9
    assert sum(probability for (lower, _), probability in probabilities.items() if lower > relevant) <= 0.05 + 1e-9


def test_bounds_are_tight():
    assert compute_relevant_bounds(100, 100, 7, 0.025) == (7, 7)
    assert compute_relevant_bounds(1_000_000, 300, 0, 0.05) == (0, pytest.approx(9935, abs=5))  # 1 - 0.05 ** (1 / 300)


@pytest.mark.parametrize(("population", "max_relevant_count"), [(300, 0), (300, 9), (100_000, 222)])
def test_planned_sample_without_relevant_items_proves_upper_bound(population, max_relevant_count):
    assert (
        compute_relevant_bounds(population, compute_sample_size(population, max_relevant_count, 0.015), 0, 0.015)[1]
        <= max_relevant_count
    )


def test_upper_bound_of_zero_requires_entire_population():
    assert compute_sample_size(300, 0, 0.015) == 300


def test_round_risks_sum_to_at_most_total_risk():
    assert 0.049 < sum(2 * compute_round_risk(0.95, number) for number in range(1, 1000)) <= 0.05
