"""Who stays for whom at the end of a job, among simulated ranks."""

from harness.watched import start_job
from safedist._core.snapshot import Presence, Snapshot

LONG = 600.0


def test_the_stores_host_leaves_last_and_the_others_at_once(simulation):
    ranks, began = start_job(simulation, 3), simulation.now()
    early = [ranks[0].finish(LONG), ranks[1].finish(LONG)]
    simulation.run(100)
    host, other, last = simulation.run([*early, ranks[2].finish(LONG)])
    assert all(was_free for was_free, _ in (host, other, last))
    assert other[1] < began + 2 and last[1] <= host[1] < began + 103
    assert [rank.reports for rank in ranks] == [[]] * 3


def test_under_several_agents_every_rank_waits_for_the_last(simulation):
    ranks, began = start_job(simulation, 3, several_agents=True), simulation.now()
    early = [ranks[0].finish(LONG), ranks[1].finish(LONG)]
    simulation.run(400)
    results = simulation.run([*early, ranks[2].finish(LONG)])
    assert all(was_free and 400 <= at - began < 405 for was_free, at in results)


def test_the_wait_ends_at_the_timeout(simulation):
    ranks, began = start_job(simulation, 2), simulation.now()
    ((was_free, at),) = simulation.run([ranks[0].finish(30)])
    assert not was_free and 30 <= at - began < 31


def test_a_rank_that_shows_no_life_is_not_waited_for_to_the_timeout(simulation):
    ranks, began = start_job(simulation, 2), simulation.now()
    ranks[1].client.link.is_cut = True
    ((was_free, at),) = simulation.run([ranks[0].finish(LONG)])
    assert was_free and at - began < 65


def test_a_dead_rank_is_signed_off_once_by_whoever_sees_it(simulation):
    ranks = start_job(simulation, 3)
    ranks[2].client.link.is_cut = True
    for neighbour in ranks[:2]:
        neighbour.sign_off.mark_dead(Snapshot(2, presence=Presence.DEAD))
    simulation.run(3)
    assert [rank.exchange.departures for rank in ranks[:2]] == [1, 1]
    began = simulation.now()
    results = simulation.run([rank.finish(LONG) for rank in ranks[:2]])
    assert all(was_free and at - began < 3 for was_free, at in results)


def test_a_rank_that_finishes_while_others_wait_is_named_in_seconds(simulation):
    ranks = start_job(simulation, 3)
    ranks[0].script.enter("barrier")
    ranks[2].script.enter("barrier")
    ranks[1].finish()
    simulation.run(6)
    assert [rank.verdicts for rank in ranks[::2]] == [[("rank-exited", [1])]] * 2


def destroy_group(simulation, rank):
    def destroy():
        rank.sign_off.depart()
        return rank.sign_off.let_store_close(), simulation.now()

    return simulation.start_thread("script", destroy)


def test_the_store_may_close_as_soon_as_all_have_destroyed_the_group(simulation):
    ranks, began = start_job(simulation, 3), simulation.now()
    results = simulation.run([destroy_group(simulation, rank) for rank in ranks])
    assert all(has_detached and at - began < 1.5 for has_detached, at in results)


def test_the_store_stays_for_a_rank_that_has_not_destroyed_the_group(simulation):
    ranks, began = start_job(simulation, 3), simulation.now()
    results = simulation.run([destroy_group(simulation, rank) for rank in ranks[:2]])
    assert all(not has_detached and at - began < 1.5 for has_detached, at in results)


def test_the_hosts_last_call_is_one_that_the_server_finishes_before_it_answers(simulation):
    ranks, methods = start_job(simulation, 2), []
    ranks[0].client.link.pause = lambda method, key: methods.append(method)
    simulation.run([rank.finish() for rank in ranks])
    assert methods[-2:] == ["add", "num_keys"]
