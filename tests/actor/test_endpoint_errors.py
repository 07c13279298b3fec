"""What a caller sees when an endpoint or a constructor raises."""

import gc
import threading

import pytest
from support.actors import Runner, fail_on, values
from support.system import eventually

import mesh as mon
from mesh.actor import ActorError


@pytest.fixture(scope="module")
def actors(procs):
    return procs.spawn("runner", Runner)


def test_an_error_comes_at_once_with_its_rank_exception_and_traceback(actors, tmp_path):
    def body(self):
        fail_on(1)
        eventually((tmp_path / "go").exists)

    with pytest.raises(ActorError, match=r"(?s)run of 'runner' on rank 3.*in fail_on") as caught:
        actors.slice(hosts=1).run.call(body).get(10)
    (tmp_path / "go").touch()
    assert (caught.value.rank, type(caught.value.exception)) == (3, ValueError)
    assert isinstance(caught.value, mon.MeshError) and values(actors.echo.call(1)) == [1] * 4


def test_what_cannot_be_pickled_is_named(actors):
    class Fragile:
        def __reduce__(self):
            return int, ("not a number",)

    def raise_a_lock(self):
        raise KeyError(threading.Lock())

    one = actors.slice(hosts=0, gpus=0)
    for text, call in [
        ("result cannot be pickled.*lock", lambda: one.run.call_one(lambda self: threading.Lock())),
        ("raised KeyError", lambda: one.run.call_one(raise_a_lock)),
        ("raised ValueError.*not a number", lambda: one.echo.call_one(Fragile())),
        (
            "result of run.*cannot be read.*not a number",
            lambda: one.run.call_one(lambda self: Fragile()),
        ),
    ]:
        with pytest.raises(ActorError, match=text):
            call().get(20)


def test_a_failing_constructor(procs):
    broken = procs.spawn("broken", Runner, lambda self: fail_on(2))
    with pytest.raises(ActorError, match=r"__init__ of 'broken' on rank 2.*no good"):
        broken.initialized.get(20)
    with pytest.raises(ActorError, match=r"constructor had raised.*no good"):
        broken.echo.call().get(20)
    assert values(broken.slice(hosts=0).echo.call(1)) == [1, 1]


def test_a_failed_broadcast_and_a_dropped_future_are_reported(actors, capsys, tmp_path):
    actors.slice(hosts=0).run.broadcast(
        lambda self: fail_on(1) or eventually((tmp_path / "go").exists)
    )
    eventually(lambda: "no good on 1" in capsys.readouterr().err)  # While the other rank runs.
    (tmp_path / "go").touch()
    actors.run.call(lambda self: fail_on(2))
    eventually(lambda: gc.collect() < 0 or "no good on 2" in capsys.readouterr().err)


def test_a_remote_traceback_has_the_file_and_the_source_line(actors):
    def fail(self):
        raise KeyError(len("a line that only the source has"))

    with pytest.raises(
        ActorError, match=r"test_endpoint_errors.py.*\n.*a line that only the source has"
    ):
        actors.run.call(fail).get(20)
    with pytest.raises(TypeError, match="a Future stays in its process"):
        actors.echo.call(actors.echo.call(1))
