"""The messages and the signs of life between simulated agents."""

import pytest

from safedist._commands.run.peers import AgentFlag, Peers

PATIENCE = 3.0


def start_agents(simulation, names="abc"):
    """Returns the agents, which have met and seen each other, and their links to the store."""
    clients = [simulation.client() for _ in names]
    agents = [Peers(client, name) for client, name in zip(clients, names)]
    for rank, agent in enumerate(agents):
        agent.meet(names[rank + 1 :] + names[:rank], f"host-{names[rank]}", [rank])
    simulation.run(2)
    return agents, [client.link for client in clients]


def at_once(simulation, *calls):
    """Make each call on an agent's main thread. Returns their results."""
    return simulation.run([simulation.start_thread("agent", call) for call in calls])


def lost_nodes(simulation, agent):
    (lost,) = at_once(simulation, lambda: agent.find_lost(PATIENCE))
    return [(node.host, node.ranks, node.left) for node in (peer.as_lost() for peer in lost)]


def test_a_message_that_is_overtaken_still_arrives_and_holds_up_no_other(simulation):
    (slow, quick, reader), links = start_agents(simulation)
    links[0].pause = lambda method, key: 5 if (method, key) == ("set", "message/1") else None
    at_once(simulation, lambda: slow.send({"text": "first"}))
    at_once(simulation, lambda: quick.send({"text": "second"}))
    at_once(simulation, lambda: reader.add("anything", 0))
    assert reader.messages == [{"text": "second"}]
    simulation.run(5)
    assert reader.messages == [{"text": "second"}, {"text": "first"}]


def test_of_messages_with_the_same_once_only_one_goes_out(simulation):
    agents, _ = start_agents(simulation)
    at_once(simulation, *(lambda a=a: a.send({"from": id(a)}, once="topic") for a in agents))
    at_once(simulation, lambda: agents[0].send({"from": "later"}, once="another topic"))
    simulation.run(2)
    assert len(agents[0].messages) == 2
    assert all(agent.messages == agents[0].messages for agent in agents)


def test_whoever_sees_the_full_total_has_read_every_message_sent_before(simulation):
    agents, _ = start_agents(simulation)

    def answer(agent):
        agent.send({"text": "answer"})
        return agent.add("answered", 1), len(agent.messages)

    assert max(at_once(simulation, *(lambda a=a: answer(a) for a in agents))) == (3, 3)


def test_a_new_agent_inherits_neither_messages_nor_the_flags_of_its_namesake(simulation):
    (watcher, old), _ = start_agents(simulation, "ab")
    at_once(simulation, lambda: old.send({"text": "old"}), lambda: old.set_flag(AgentFlag.GONE))
    at_once(simulation, old.stop)
    new = Peers(simulation.client(), "b")
    simulation.run(2)
    assert new.messages == [] and lost_nodes(simulation, watcher) == []


def test_living_peers_are_cleared_without_waiting_out_the_patience(simulation):
    agents, _ = start_agents(simulation)
    began = simulation.now()
    assert lost_nodes(simulation, agents[0]) == []
    assert simulation.now() - began < PATIENCE


def test_a_silent_peer_is_lost_even_if_it_was_not_followed_at_rest(simulation):
    agents, links = start_agents(simulation, "abcde")
    assert [bool(peer.count) for peer in agents[0].others] == [True, True, False, False]
    links[4].hangs = True
    assert lost_nodes(simulation, agents[0]) == [("host-e", [4], False)]


def test_a_pause_of_the_whole_job_is_not_silence(simulation):
    agents, links = start_agents(simulation, "ab")
    links[0].hangs = links[1].hangs = True
    simulation.run(60)
    links[0].hangs = False
    simulation.run(1.9)
    assert not agents[0].others[0].is_lost(PATIENCE + 1)


def test_a_peer_that_leaves_is_named_at_once_and_is_lost_when_it_has_gone(simulation):
    (watcher, leaver), _ = start_agents(simulation, "ab")
    at_once(simulation, lambda: leaver.set_flag(AgentFlag.LEAVING))
    at_once(simulation, lambda: leaver.set_flag(AgentFlag.LEAVING))  # a second signal
    simulation.run(1)
    assert lost_nodes(simulation, watcher) == [("host-b", [1], True)]
    assert not watcher.others[0].is_lost(PATIENCE)
    at_once(simulation, lambda: leaver.set_flag(AgentFlag.GONE))
    simulation.run(1)
    assert watcher.others[0].is_lost(PATIENCE)


@pytest.mark.parametrize("flag", [AgentFlag.FINISHED, AgentFlag.FAILED])
def test_a_peer_that_ended_by_itself_is_not_lost(simulation, flag):
    (watcher, other), _ = start_agents(simulation, "ab")
    at_once(simulation, lambda: other.set_flag(flag))
    at_once(simulation, other.stop)
    simulation.run(2 * PATIENCE)
    assert lost_nodes(simulation, watcher) == []


def test_an_agent_of_stock_torchrun_is_never_lost(simulation):
    agent = Peers(simulation.client(), "a")
    agent.meet(["stock"], "host-a", [0])
    simulation.run(2 * PATIENCE)
    assert lost_nodes(simulation, agent) == []


@pytest.mark.parametrize("trouble", ["hangs", "is_cut"])
def test_trouble_with_the_store_neither_blocks_the_agent_nor_loses_a_peer(simulation, trouble):
    (agent, _), links = start_agents(simulation, "ab")
    setattr(links[0], trouble, True)
    began = simulation.now()
    assert at_once(simulation, lambda: agent.add("answered", 1)) == [0]
    assert simulation.now() - began < 2.5 and agent.store.is_cut_off(2.0)
    assert lost_nodes(simulation, agent) == []
