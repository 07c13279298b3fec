"""mesh moves tensors between processes. See README.md, and docs/reference.md for every call."""

import importlib as _importlib
import typing as _typing

from torch.distributed import (
    Backend,
    FileStore,
    GroupMember,
    HashStore,
    PrefixStore,
    ProcessGroup,
    ReduceOp,
    Store,
    TCPStore,
    all_gather_coalesced,
    all_reduce_coalesced,
    get_backend,
    get_backend_config,
    get_node_local_rank,
    get_process_group_ranks,
    group,
    is_available,
    is_backend_available,
    is_gloo_available,
    is_mpi_available,
    is_nccl_available,
    is_torchelastic_launched,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mesh import _portable, _settings
from mesh._elastic.api import elastic
from mesh._errors import (
    ActorError,
    DeadlockError,
    MeshError,
    MeshTimeoutError,
    MismatchError,
    PeerDiedError,
)
from mesh._integrations import drop_in as _drop_in
from mesh._integrations import registries as _registries
from mesh._launch.spawn import spawn
from mesh._runtime import world as _world
from mesh._runtime.devices import get_device
from mesh._runtime.groups import destroy_group, device_mesh, new_group
from mesh._runtime.ranks import get_local_rank, get_rank, get_world_size
from mesh._runtime.torch_names import (
    destroy_process_group,
    get_global_rank,
    get_group_rank,
    init_process_group,
    new_subgroups,
    new_subgroups_by_enumeration,
)
from mesh._runtime.world import init, is_initialized, shutdown
from mesh._train.api import distribute, join, no_sync
from mesh._train.batch_norm import SyncBatchNorm
from mesh._train.loader import data_loader

__version__ = "0.1.0"

if _typing.TYPE_CHECKING:
    from mesh._runtime.collectives import (
        all_gather,
        all_gather_into_tensor,
        all_gather_single,
        all_reduce,
        all_to_all,
        all_to_all_single,
        barrier,
        broadcast,
        gather,
        gather_single,
        monitored_barrier,
        reduce,
        reduce_scatter,
        reduce_scatter_single,
        reduce_scatter_tensor,
        scatter,
    )
    from mesh._runtime.memory import empty
    from mesh._runtime.messages import (
        P2POp,
        Work,
        batch_isend_irecv,
        irecv,
        isend,
        probe,
        recv,
        send,
        sendrecv,
    )
    from mesh._runtime.object_collectives import (
        all_gather_object,
        broadcast_object_list,
        gather_object,
        scatter_object_list,
    )
    from mesh._runtime.object_messages import (
        isend_object,
        recv_object,
        recv_object_list,
        send_object,
        send_object_list,
    )
    from mesh._weights.store import WeightStore
else:

    def __getattr__(name):
        """Loads the extension on first use, so that importing mesh never compiles."""
        if name in ("actor", "job", "lightning", "pytorch_lightning", "rdma", "spmd"):
            return _importlib.import_module(f"mesh.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'mesh' has no attribute {name!r}")
        if not _portable.is_linux():
            return _portable.stand_in(name)
        if name == "WeightStore":
            return _importlib.import_module("mesh._weights.store").WeightStore
        for part in ("collectives", "memory", "messages", "object_collectives", "object_messages"):
            names = vars(_importlib.import_module(f"mesh._runtime.{part}"))
            globals().update({public: names[public] for public in names.keys() & __all__})
        return globals()[name]

    def __dir__():
        return list(__all__)


__all__ = [
    "ActorError",
    "Backend",
    "DeadlockError",
    "DeviceMesh",
    "FileStore",
    "GroupMember",
    "HashStore",
    "MeshError",
    "MeshTimeoutError",
    "MismatchError",
    "P2POp",
    "PeerDiedError",
    "PrefixStore",
    "ProcessGroup",
    "ReduceOp",
    "Store",
    "SyncBatchNorm",
    "TCPStore",
    "WeightStore",
    "Work",
    "all_gather",
    "all_gather_coalesced",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "all_reduce",
    "all_reduce_coalesced",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_object_list",
    "data_loader",
    "destroy_group",
    "destroy_process_group",
    "device_mesh",
    "distribute",
    "elastic",
    "empty",
    "gather",
    "gather_object",
    "gather_single",
    "get_backend",
    "get_backend_config",
    "get_device",
    "get_global_rank",
    "get_group_rank",
    "get_local_rank",
    "get_node_local_rank",
    "get_process_group_ranks",
    "get_rank",
    "get_world_size",
    "group",
    "init",
    "init_device_mesh",
    "init_process_group",
    "irecv",
    "is_available",
    "is_backend_available",
    "is_gloo_available",
    "is_initialized",
    "is_mpi_available",
    "is_nccl_available",
    "is_torchelastic_launched",
    "isend",
    "isend_object",
    "join",
    "monitored_barrier",
    "new_group",
    "new_subgroups",
    "new_subgroups_by_enumeration",
    "no_sync",
    "probe",
    "recv",
    "recv_object",
    "recv_object_list",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
    "scatter_object_list",
    "send",
    "send_object",
    "send_object_list",
    "sendrecv",
    "shutdown",
    "spawn",
]

_world.register_backend()
_registries.register_strategies()
if _settings.wants_drop_in() and _portable.is_linux():
    _drop_in.install()
