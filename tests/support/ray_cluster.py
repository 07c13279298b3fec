"""A real Ray cluster on this machine, in namespaces that have only loopback.

Left to itself, Ray looks up a route to a public address, and asks the name server and the cloud's
metadata service. The settings here stop that in Ray 2.61, and the namespace makes sure. Check with
strace before changing the version.

`python ray_cluster.py NODES COMMAND...` runs a command beside such a cluster, and then ends it all.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

_ISOLATE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


def beside_ray(nodes):
    """The start of such a command. In it, ray.init("auto") finds the cluster."""
    return [sys.executable, __file__, str(nodes)]


def _hide_this_machine():
    home = Path("/mnt")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "ray", home], check=True)
    files = {
        "hosts": f"127.0.0.1 localhost {socket.gethostname()}",
        "nsswitch.conf": "hosts: files",
        "resolv.conf": "nameserver 127.0.0.1",
    }
    for name, text in files.items():
        (home / name).write_text(text + "\n")
        subprocess.run(["mount", "--bind", home / name, f"/etc/{name}"], check=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ |= dict.fromkeys(["HOME", "RAY_TMPDIR"], str(home))
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def _run(nodes, command):
    _hide_this_machine()
    from ray.cluster_utils import Cluster

    # The head runs nothing, so that a script which starts there is on none of the nodes.
    small = {"object_store_memory": 512 << 20}
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
    for _ in range(nodes):
        cluster.add_node(num_cpus=4, **small)
    cluster.wait_for_nodes()
    return subprocess.run(command, env=os.environ | {"RAY_ADDRESS": cluster.address}).returncode


if __name__ == "__main__":
    if sys.argv[1] != "--isolated":
        os.execvp("unshare", [*_ISOLATE, sys.executable, __file__, "--isolated", *sys.argv[1:]])
    assert os.getpid() == 1, "Ray must start only inside the namespaces"
    del sys.path[0]  # This folder has modules with the names of others.
    os._exit(_run(int(sys.argv[2]), sys.argv[3:]))
