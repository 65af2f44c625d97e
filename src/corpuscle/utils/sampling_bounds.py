"""Exact hypergeometric bounds on the number of relevant documents in a population, from a random sample."""

import math
from bisect import bisect_left

from scipy.stats import hypergeom


def compute_round_risk(confidence: float, round_number: int) -> float:
    """Return the error probability allowed to each side of the interval of round `round_number`.

    The probabilities of all rounds sum to `1 - confidence`, so the interval is valid although a scan stops at the first
    round that meets its target.
    """
    return (1 - confidence) / 2 * 6 / (math.pi * round_number) ** 2


def compute_relevant_bounds(population: int, sample_count: int, relevant_count: int, risk: float) -> tuple[int, int]:
    """Return the lower and the upper bound on the relevant items in `population`, including the sampled ones."""
    possible_counts = range(relevant_count, population - (sample_count - relevant_count) + 1)
    lower_index = bisect_left(
        possible_counts,
        True,
        key=lambda count: hypergeom.sf(relevant_count - 1, population, count, sample_count) > risk,
    )
    end_index = bisect_left(
        possible_counts, True, key=lambda count: hypergeom.cdf(relevant_count, population, count, sample_count) <= risk
    )
    return relevant_count + lower_index, relevant_count + end_index - 1


def compute_sample_size(population: int, max_relevant_count: int, risk: float) -> int:
    """Return a sample size that shows at most `max_relevant_count` items to be relevant, if a fifth as many are."""
    if max_relevant_count >= population:
        return 0
    if not max_relevant_count:  # the sample would be nearly the population, and only all of it proves a recall of 1
        return population

    def is_sufficient(size: int) -> bool:
        expected_count = int(size * max_relevant_count / 5 / population)
        return bool(hypergeom.cdf(expected_count, population, max_relevant_count + 1, size) <= risk)

    return bisect_left(range(population), True, key=is_sufficient)
