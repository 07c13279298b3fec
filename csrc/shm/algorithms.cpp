#include "shm/algorithms.h"

namespace mesh {
namespace {

// In a group of one, every collective is at most a copy.
void run_alone(const Collective& call) {
  if (call.inputs.empty() || call.outputs.empty()) return;
  const Block from = call.inputs[0], to = call.outputs[0];
  if (from.data() != to.data()) copy_bytes(to.data(), from.data(), from.size());
}

}  // namespace

void run_on_board(Board& board, const Collective& call) {
  if (board.size() == 1) return run_alone(call);
  switch (call.signature.kind) {
    case Kind::barrier: return board.open(call.signature);
    case Kind::all_reduce:
    case Kind::reduce: return all_reduce(board, call);
    case Kind::reduce_scatter: return reduce_scatter(board, call);
    default: return exchange(board, call);
  }
}

}  // namespace mesh
