"""The jobs that have speed targets, and no others: short enough to run on a borrowed GPU."""

from collections.abc import Iterator

from benchmarks import attractors, rates, recall
from benchmarks.harness import Figure, Job


def jobs(full: bool) -> Iterator[Job | Figure]:
    yield from recall.sequential()
    yield recall.parallel()
    yield from rates.with_targets()
    yield from attractors.null_vectors(full)
    yield next(recall.large(full))
