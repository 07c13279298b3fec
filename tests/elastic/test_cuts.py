"""Networks that are cut in two, between hosts that are namespaces."""

import itertools
import signal

import pytest
from support.elastic import check
from support.namespaces import needs_namespaces
from support.network import routed_network
from support.ranks import RankFailed

pytestmark = [needs_namespaces, pytest.mark.slow]
QUIET = {"TORCH_CPP_LOG_LEVEL": "ERROR"}


def paths_between(some, others):
    return [path for pair in itertools.product(some, others) for path in (pair, pair[::-1])]


@pytest.mark.parametrize(
    ("places", "losers", "timeout"),
    [
        ([0, 1, 1], [0], 2),
        ([0, 1, 0, 1], [1, 3], None),
        ([0, 0, 1, 1, 1], [0, 1], None),
    ],
)
def test_only_the_majority_or_the_half_with_the_first_rank_goes_on(job, places, losers, timeout):
    with routed_network(2) as network:
        everyone, options = set(range(len(places))), {"elastic": {"timeout": timeout}}
        ranks = job(len(places), [network.hosts[place] for place in places], QUIET)
        ranks.train(**options)
        ranks.await_step(everyone)
        with network.dropping(paths_between(network.hosts[:1], network.hosts[1:])):
            ranks.await_step(everyone - set(losers))
            for rank in losers:
                with pytest.raises(RankFailed, match="no majority"):
                    ranks.results([rank])
        sizes = {line.split()[1] for line in (ranks.folder / "steps").read_text().splitlines()}
        assert sizes == {str(len(places)), str(len(places) - len(losers))}
        ranks.train(on=losers, **options)
        ranks.await_step(everyone)
        check(ranks.finish(sorted(everyone)))


def test_a_host_that_vanishes_with_the_first_rank_and_its_store(job):
    with routed_network(3) as network:
        ranks = job(3, network.hosts, QUIET)
        ranks.train()
        ranks.await_step([0, 1, 2])
        with network.unplugged(network.hosts[0]):
            ranks.signal(0, signal.SIGKILL)
            ranks.await_step([1, 2])
            check(ranks.finish([1, 2]))
