"""Paired, interleaved timing."""

from collections import defaultdict

import numpy as np


def interleave_trials(trials, rounds):
    """Call each `trials[name](round_index)` once per round, and return an array of its results by name.

    The order rotates between rounds. An extra first round is a warm-up, and its results are discarded.
    """
    results, names = defaultdict(list), list(trials)
    for round_index in range(rounds + 1):
        offset = round_index % len(names)
        order = names[offset:] + names[:offset]
        for name in order if round_index % 2 else reversed(order):
            result = trials[name](round_index)
            if round_index:
                results[name].append(result)
    return {name: np.array(results[name]) for name in names}


def format_quartiles(values, digits=3):
    """Format `values` as "median [lower quartile, upper quartile]"."""
    lower, median, upper = np.quantile(values, [0.25, 0.5, 0.75])
    return f"{median:.{digits}f} [{lower:.{digits}f}, {upper:.{digits}f}]"
