"""RayJob on a real Ray cluster: `make test-ray`."""

import sys

import pytest
from support.actors import DDP_EXAMPLE, check_ddp_example
from support.namespaces import can_make_namespaces
from support.ray_cluster import beside_ray
from support.system import run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.skipif(not can_make_namespaces(), reason="Ray is only started in a namespace"),
]


def test_the_ddp_example_matches_one_process():
    result = run(*beside_ray(2), sys.executable, DDP_EXAMPLE, "mon", "ray", timeout=250)
    check_ddp_example(result.stdout)


def test_waiting_a_killed_task_and_a_killed_script(script):
    victim = script("""
        import os, time, psutil, ray, mesh as mon
        from mesh.actor import Actor, endpoint
        from mesh.job import RayJob

        class Worker(Actor):
            @endpoint
            def task(self):
                return next(p.pid for p in psutil.Process().parents() if "ray::" in p.name())

        ray.init("auto")
        with RayJob({"x": 4}) as job:
            try:
                job.state(timeout=2)
            except mon.MeshTimeoutError as error:
                print(error)
        actors = RayJob({"x": 2}).state().x.spawn_procs().spawn("worker", Worker)
        first, second = actors.task.call().get().values()
        os.kill(second, 9)
        try:
            for _ in range(100):
                time.sleep(0.1), actors.task.call().get()
        except mon.PeerDiedError as error:
            print("lost rank", error.rank)
        print("alive", actors.slice(hosts=0).task.call_one().get() == first != second, flush=True)
        os.kill(os.getpid(), 9)
    """)
    program = script(
        f"""
        import subprocess, sys, time, psutil, ray
        subprocess.run([sys.executable, {str(victim)!r}])
        ray.init("auto")
        for _ in range(300):
            groups = {{group["state"] for group in ray.util.placement_group_table().values()}}
            left = [p for p in psutil.process_iter(["cmdline"]) if "mesh._" in str(p.info)]
            if groups == {{"REMOVED"}} and not left:
                print("freed")
                break
            time.sleep(0.1)
    """,
        "watch.py",
    )
    output = run(*beside_ray(2), sys.executable, program, timeout=250).stdout
    assert "waiting for Ray to find 4 nodes" in output
    assert "lost rank 1\n" in output and "alive True\n" in output and "freed\n" in output
