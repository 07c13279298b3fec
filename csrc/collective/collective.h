#pragma once

#include <span>
#include <string>

#include "base/bytes.h"
#include "base/call_kind.h"
#include "base/group.h"
#include "kernels/reduce.h"
#include "p2p/gpu.h"

namespace mesh {

// What the members of a collective must agree on.
struct Signature {
  Kind kind;
  DType dtype = DType::uint8;
  Reduction reduction = Reduction::none;
  uint8_t flags = 0;  // How this member moves its data; free to differ.
  Purpose purpose : 8 = Purpose::none;
  bool on_gpu : 1 = false;
  int32_t root : 23 = -1;  // An index into the group.
  uint64_t count = 0;      // Elements in the largest block.
  // A hash of the block sizes where those differ. For all_to_all, hashes of what this member sends
  // less those of what it expects, so that the digests of all members sum to zero.
  uint64_t digest = 0;

  size_t bytes() const { return count * size_of(dtype); }
};

// The sizes of an all_to_all are checked by the sum of the digests.
inline bool same_call(const Signature& a, const Signature& b) {
  return a.kind == b.kind && a.purpose == b.purpose && a.dtype == b.dtype &&
         a.reduction == b.reduction && a.root == b.root && a.on_gpu == b.on_gpu &&
         (a.kind == Kind::all_to_all || (a.count == b.count && a.digest == b.digest));
}

// One member's call. Blocks are contiguous; where there is one per member, they are in group order.
//
//                    inputs           outputs
//   broadcast        1 at the root    1 elsewhere
//   all_reduce       1                1
//   reduce           1                1 at the root
//   all_gather       1                n
//   gather           1                n at the root
//   scatter          n at the root    1
//   reduce_scatter   n                1
//   all_to_all       n                n
struct Collective {
  Signature signature;
  std::span<const Block> inputs{};
  std::span<const Block> outputs{};
  ReduceKernel kernel = nullptr;
  int divisor = 0;  // What avg divides by, if not by the number of members.

  GpuStream stream = nullptr;  // For a call on the GPU.
  bool in_one_buffer = false;  // The members' blocks are its equal parts.

  int divisor_for(int members) const { return divisor != 0 ? divisor : members; }
};

// The blocks of a collective that only moves data. They are empty where nothing goes.
inline Block block_for(const Collective& call, const Group& group, int member) {
  if (call.inputs.empty() || (call.signature.kind == Kind::gather && member != call.signature.root))
    return {};
  return call.inputs[std::ssize(call.inputs) == group.size() ? member : 0];
}

inline Block block_from(const Collective& call, const Group& group, int member) {
  if (std::ssize(call.outputs) == group.size()) return call.outputs[member];
  return !call.outputs.empty() && member == call.signature.root ? call.outputs[0] : Block{};
}

// Fills in count, digest and kernel.
Collective make_collective(Signature signature, std::span<const Block> inputs,
                           std::span<const Block> outputs, int me);

// That of the first call, but different if any of the others is. None may be an all_to_all.
Signature signature_of_batch(std::span<const Collective> calls);

// Whether an output would overwrite input that other members may still need.
bool clobbers_inputs(const Collective& call, int me);

// "all_reduce(100 x float32, op=sum)"
std::string describe(const Signature& signature, const Group& group);

// Throws the same mismatch error on every member unless all signatures agree.
void require_agreement(std::span<const Signature> signatures, const Group& group);
// What a member sent cannot belong to the call that all have agreed on.
[[noreturn]] void fail_garbled_step();

}  // namespace mesh
