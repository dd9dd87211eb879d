"""Ops that take a whole algorithm, where most are a line or two."""

from __future__ import annotations

from tilefwk.importers.aten.algorithms import bags, counting, distances, ordering, sampling, special

RULES = {**bags.RULES, **counting.RULES, **distances.RULES, **ordering.RULES, **sampling.RULES, **special.RULES}
