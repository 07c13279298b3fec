#include "collective/shm/algorithms.h"

namespace mesh {
namespace {

// In a group of one, every collective is at most a copy.
void run_alone(const Collective& call) {
  if (call.inputs.empty() || call.outputs.empty()) return;
  const Block from = call.inputs[0], to = call.outputs[0];
  if (from.data() != to.data()) copy_bytes(to.data(), from.data(), from.size());
}

}  // namespace

void run_in_workspace(Workspace& workspace, const Collective& call) {
  if (workspace.size() == 1) return run_alone(call);
  switch (call.signature.kind) {
    case Kind::barrier: return workspace.open(call.signature);
    case Kind::all_reduce:
    case Kind::reduce: return all_reduce(workspace, call);
    case Kind::reduce_scatter: return reduce_scatter(workspace, call);
    default: return exchange(workspace, call);
  }
}

}  // namespace mesh
