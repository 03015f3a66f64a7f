"""Prints a made-up click log in the Criteo layout. Each seed gives other samples of one rule."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator

import numpy as np

COUNTS, CATEGORIES = 13, 26
LINES_AT_ONCE = 4096


def lines(samples: int, seed: int) -> Iterator[str]:
    """A click depends on a count, on each category's value, and on how two of those go together."""
    rule, dice = np.random.default_rng(0), np.random.default_rng([seed, 1])
    sizes = np.geomspace(4, 10_000_000, CATEGORIES).astype("int64")
    effects, tastes = rule.normal(0, 0.3, 1 << 16), rule.normal(0, 0.7, (1 << 16, 2))
    for first in range(0, samples, LINES_AT_ONCE):
        counts = dice.geometric(0.1, (LINES_AT_ONCE, COUNTS)) - 1
        ranks = dice.zipf(1.2, (LINES_AT_ONCE, CATEGORIES)) % sizes
        values = (ranks * CATEGORIES + np.arange(CATEGORIES)) * 0x9E3779B1 % 2**32
        places = values >> 16
        logits = effects[places].sum(1) + (tastes[places[:, 2]] * tastes[places[:, 3]]).sum(1)
        logits += 0.4 * np.log1p(counts[:, 0])
        clicks = dice.logistic(size=LINES_AT_ONCE) < logits - logits.mean() - 1.5
        is_missing = dice.random((LINES_AT_ONCE, COUNTS + CATEGORIES)) < 0.03
        for n in range(min(LINES_AT_ONCE, samples - first)):
            fields = [*map(str, counts[n].tolist()), *(f"{v:08x}" for v in values[n].tolist())]
            kept = (
                "" if gone else field for field, gone in zip(fields, is_missing[n], strict=True)
            )
            yield "\t".join([str(int(clicks[n])), *kept]) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sys.stdout.writelines(lines(args.samples, args.seed))
