"""Deaths at each point of a step. The answer is always that of one undisturbed process."""

import signal
import sys
import time

import pytest
import torch
from support.elastic import check, die
from support.ranks import TINY, RankFailed
from support.system import eventually

import mesh as mon
from mesh._bootstrap.job_log import Stage

POINTS = ["forward", "backward", "before the step", "after the step", "between epochs", "the end"]


def dies_at(victim, point, batch):
    return lambda *where: where == (victim, point, batch) and die()


@pytest.mark.parametrize("point", POINTS)
def test_the_survivors_end_as_if_nobody_had_died(job, point):
    index = POINTS.index(point)
    victim, overlaps = index % 3, str(index // 2 % 2)
    ranks = job(3, [0, 1, 1] if index % 2 else None, TINY | {"MESH_OVERLAP": overlaps})
    ranks.train(3, dies_at(victim, point, 18 if point == "the end" else 12), scale=True)
    survivors = [rank for rank in range(3) if rank != victim]
    outcomes = ranks.results(survivors)
    check(outcomes, scale=True)
    for new, (old, (_, _, worlds)) in enumerate(zip(survivors, outcomes, strict=True)):
        # If `train` had returned on all survivors, it is not called again.
        assert worlds == [(old, 3)] + [(new, 2)] * (point != "the end")


def test_a_step_counts_if_only_one_survivor_has_taken_it(job):
    def at(rank, point, batch):
        if (point, batch, mon.get_world_size()) == ("before the step", 8, 3):
            if rank == 0:
                mon.recv(torch.zeros(1), 1)
            elif rank == 1:
                time.sleep(0.2)
                die()
        if rank == 0 and point == "forward" and mon.get_world_size() == 2:
            assert batch > 8

    ranks = job(3)
    ranks.train(2, at)
    check(ranks.results([0, 2]))


def test_a_collective_after_the_step_costs_no_update_of_scheduler_or_scaler(job):
    def at(rank, point, batch):
        if point == "after the step":
            if (rank, batch) == (2, 7):
                die()
            mon.barrier()

    ranks = job(3)
    ranks.train(2, at, scale=True)
    check(ranks.results([0, 1]), scale=True)


@pytest.mark.parametrize("accumulate", [3, 4])
def test_accumulated_batches_are_taken_again(job, accumulate):
    ranks = job(3)
    ranks.train(4, dies_at(0, "forward", 8), accumulate=accumulate)
    check(ranks.results([1, 2]), accumulate=accumulate)


@pytest.mark.parametrize("persistent", [False, True])
def test_loader_workers_neither_hide_a_death_nor_lose_what_they_prefetched(job, persistent):
    ranks = job(2)
    loading = {"num_workers": 2, "persistent_workers": persistent}
    ranks.train(2, dies_at(0, "backward", 3), loading=loading)
    check(ranks.results([1]))


def test_ranks_die_during_a_recovery_until_one_is_left(job):
    def at(rank, point, batch):
        if (rank, point, batch) == (0, "forward", 5):
            die()
        if point == "loading" and (rank, mon.get_world_size()) in [(1, 3), (3, 2)]:
            die()

    ranks = job(4, [0, 1, 0, 1])
    ranks.train(2, at)
    check(outcomes := ranks.results([2]))
    assert outcomes[0][2] == [(2, 4), (0, 1)]


@pytest.mark.parametrize("hosts", [None, [0, 1, 2]])
def test_replacements_join_until_none_of_the_first_ranks_is_left(job, hosts):
    ranks = job(3, hosts)
    ranks.train()
    ranks.await_step([0, 1, 2])
    for victim in range(3):
        ranks.signal(victim, signal.SIGKILL)
        ranks.await_step({0, 1, 2} - {victim})
        ranks.train(on=[victim])
        ranks.await_step([0, 1, 2])
    check(outcomes := ranks.finish([0, 1, 2]))
    assert [worlds[0] for _, _, worlds in outcomes] == [(2, 3)] * 3
    assert [worlds[-1] for _, _, worlds in outcomes] == [(0, 3), (1, 3), (2, 3)]


def test_too_few_ranks_wait_for_a_replacement_and_then_raise(job):
    ranks, options = job(2), {"elastic": {"min_ranks": 2, "timeout": 4}}
    ranks.train(**options)
    ranks.await_step([0, 1])
    ranks.signal(0, signal.SIGKILL)
    ranks.train(on=[0], **options)
    ranks.await_step([0, 1])
    ranks.signal(1, signal.SIGKILL)
    with pytest.raises(RankFailed, match=r"MeshTimeoutError: only 1 rank.* min_ranks is 2"):
        ranks.results([0])
    assert {line.split()[1] for line in (ranks.folder / "steps").read_text().splitlines()} == {"2"}


@pytest.mark.parametrize(("hosts", "stopped"), [(None, 0), ([0, 0, 1], 2)])
def test_a_stopped_rank_is_left_out_and_raises_even_after_the_others_have_ended(
    job, hosts, stopped
):
    ranks = job(3, hosts)
    ranks.train(elastic={"timeout": 2})
    ranks.await_step([0, 1, 2])
    ranks.signal(stopped, signal.SIGSTOP)
    others = sorted({0, 1, 2} - {stopped})
    ranks.await_step(others)
    check(ranks.finish(others))
    for rank in others:
        ranks.ranks[rank].kill(0)
    ranks.signal(stopped, signal.SIGCONT)
    with pytest.raises(RankFailed, match=f"rank {stopped} was left out"):
        ranks.results([stopped])


def test_of_two_ranks_the_second_stops_when_the_first_is_silent(job):
    ranks = job(2)
    ranks.train(elastic={"timeout": 1})
    ranks.await_step([0, 1])
    ranks.signal(0, signal.SIGSTOP)
    with pytest.raises(RankFailed, match=r"rank 0 did not answer.* no majority"):
        ranks.results([1])
    ranks.signal(0, signal.SIGCONT)
    ranks.await_step([0])
    check(ranks.finish([0]))


def test_without_a_timeout_a_recovery_waits_for_a_stopped_rank(job):
    ranks = job(3)
    ranks.train()
    ranks.await_step([0, 1, 2])
    ranks.ranks[0].stop(0)
    ranks.signal(1, signal.SIGKILL)
    assert ranks.ranks[2].is_busy(0, 2.5)
    ranks.signal(0, signal.SIGCONT)
    ranks.await_step([0, 2])
    check(ranks.finish([0, 2]))


def test_an_error_of_the_users_code_ends_the_job(job):
    def at(*where):
        if where == (1, "forward", 4):
            raise KeyError("mine")

    ranks = job(3)
    ranks.train(at=at)
    with pytest.raises(RankFailed, match="KeyError: 'mine'"):
        ranks.results([1])
    ranks.ranks[1].kill(0)
    for rank in (0, 2):
        with pytest.raises(RankFailed, match="PeerDiedError: rank 1 raised KeyError"):
            ranks.results([rank])


def test_the_users_own_timeout_is_an_error_too(job):
    def at(*where):
        if where == (1, "forward", 4):
            mon.recv(torch.zeros(1), 0, timeout=0.01)

    ranks = job(2)
    ranks.train(at=at, elastic={"timeout": 30})
    with pytest.raises(RankFailed, match=r"MeshTimeoutError: rank 1 timed out after 0\.01 s"):
        ranks.results([1])


def test_a_rank_that_exits_with_zero_is_only_gone(job):
    ranks = job(2)
    ranks.train(2, lambda *where: where == (0, "forward", 4) and sys.exit())
    check(ranks.results([1]))


@pytest.mark.parametrize("then", ["returns", "raises"])
def test_a_rank_that_was_left_out_neither_returns_nor_ends_the_job(job, then):
    def at(rank, point, batch):
        if (rank, point) == (0, "the end") and mon.get_world_size() == 3:
            eventually((folder / "over").exists)
            assert then == "returns"

    folder = (ranks := job(3)).folder
    ranks.train(1, at, elastic={"timeout": 1})
    check(ranks.results([1, 2]))
    (folder / "over").touch()
    with pytest.raises(RankFailed, match="was left out" if then == "returns" else "AssertionError"):
        ranks.results([0])
    assert ranks.log.refresh().stages[0] is Stage.INSIDE


def test_a_misuse_of_mesh_after_each_step_is_not_taken_for_a_change_of_ranks(job):
    def at(rank, point, batch):
        if (rank, point) == (1, "after the step"):
            raise mon.MeshError("misuse")

    ranks = job(2)
    ranks.train(2, at)
    with pytest.raises(RankFailed, match="MeshError: misuse"):
        ranks.results([1])
