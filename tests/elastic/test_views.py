"""The rule that keeps two halves from both going on, and the mailbox that it relies on."""

import socket
from contextlib import closing

from hypothesis import given
from hypothesis import strategies as st
from support.system import eventually

from mesh._bootstrap.network import Choice
from mesh._elastic.mailbox import Mailbox, Reach
from mesh._elastic.views import View, Views


@given(st.lists(st.sampled_from(["left", "right", "dead"]), min_size=1, max_size=8), st.data())
def test_two_sides_never_both_have_a_quorum_whichever_deaths_each_knows(fates, data):
    view = View(0, tuple(range(len(fates))))
    left, right, dead = (
        {m for m in view.members if fates[m] == f} for f in ("left", "right", "dead")
    )
    known = [{m for m in sorted(dead) if data.draw(st.booleans())} for _ in range(2)]
    assert not (view.has_quorum(left, known[0]) and view.has_quorum(right, known[1]))
    # If both know of all deaths, one side does go on.
    assert (view.has_quorum(left, dead) or view.has_quorum(right, dead)) == bool(left | right)


def test_a_view_that_may_have_been_established_elsewhere_counts_too():
    views = Views(View(0, (0, 1, 2)))
    assert views.has_quorum({1, 2}, set())
    views.accept(View(1, (0, 1, 2, 3, 4, 5)))
    assert not views.has_quorum({1, 2}, set())
    assert views.has_quorum({1, 2}, {3, 4, 5})


def test_a_mailbox_ignores_strangers_and_keeps_the_last_words_of_the_dead():
    boxes = [Mailbox(host, Choice("127.0.0.1", "the test")) for host in "ab"]
    with closing(boxes[0]) as own, closing(boxes[1]) as other:
        for rubbish in (b"0" * 64 + b'{"kind": "view"}\n', b"x" * 1000):
            with socket.create_connection(("127.0.0.1", own.contact.port)) as stranger:
                stranger.sendall(rubbish)
        eventually(lambda: own.receive() == [] and own.reach(other.contact) is Reach.OPEN)
        other.send(own.contact, "last", text="x" * 10_000)
        other.flush([own.contact], 10)
        other.close()
        received = []
        eventually(lambda: received.extend(own.receive()) or own.is_known_dead(other.contact))
        assert received == [{"kind": "last", "sender": other.contact, "text": "x" * 10_000}]
