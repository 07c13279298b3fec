// The collectives that only move data. Each sender decides for itself: its blocks go through the
// workspace, or are read straight from where they lie.

#include "collective/shm/algorithms.h"
#include "memory/huge_pages.h"

namespace mesh {
namespace {

class Exchange {
 public:
  Exchange(Workspace& workspace, const Collective& call)
      : workspace_(workspace),
        call_(call),
        personal_(call.signature.kind == Kind::scatter || call.signature.kind == Kind::all_to_all),
        blocks_(personal_ ? workspace.size() : 1) {}

  void run() {
    Signature own = call_.signature;
    own.flags = !sends() ? kSendsNothing : prefers_direct() ? kPostsLocations : 0;
    if (own.flags == kPostsLocations) post_locations(workspace_, call_.inputs);
    if (own.flags == 0) stage(0);
    workspace_.open(own);

    size_t rounds = 1;
    bool any_direct = false;
    for (int member = 0; member < workspace_.size(); ++member) {
      const Signature& theirs = workspace_.signature(member);
      any_direct |= theirs.flags == kPostsLocations;
      if (theirs.flags == 0 && lane(theirs) < theirs.bytes())
        rounds = std::max(rounds, divide_up(theirs.bytes(), lane(theirs)));
    }
    for (size_t round = 0;;) {
      collect(round);
      if (++round == rounds) break;
      if (own.flags == 0) stage(round);
      workspace_.sync();
    }
    // A sender must stay until its buffer has been read.
    if (any_direct) workspace_.sync_after_direct_reads();
  }

 private:
  size_t lane(const Signature& signature) const {
    return stride_for(signature.bytes(),
                      personal_ ? workspace_.lane_capacity() : workspace_.capacity());
  }

  bool sends() const {
    const Signature& signature = call_.signature;
    return !call_.inputs.empty() &&
           !(signature.kind == Kind::gather && signature.root == workspace_.me());
  }

  bool prefers_direct() const {
    const size_t size = call_.signature.bytes();
    if (size >= workspace_.tuning().shared_bytes && all_shared(workspace_, call_.inputs))
      return true;
    // Staging wins where several readers share a block. Where a pair both write and read lanes, it
    // also wins until a call no longer fits into the cores' own caches.
    const bool one_way = call_.signature.root >= 0, is_pair = workspace_.size() == 2;
    const size_t least = workspace_.tuning().direct_bytes * (one_way ? 1 : 8);
    if (size < least || !(is_pair || (personal_ && one_way))) return false;
    // An all_gather reads its input once for both copies, which pays when that comes from memory.
    if (call_.signature.kind == Kind::all_gather && size > 8 * least) return false;
    for (int member = 0; member < workspace_.size(); ++member) {
      if (member != workspace_.me() && !workspace_.peer(member).copies_directly()) return false;
    }
    for (const Block input : call_.inputs) note_transfer(workspace_.caller(), input);
    return std::ranges::all_of(call_.inputs, suits_direct_copy);
  }

  // Where the block from `member` goes; empty if there is none.
  Block output_from(int member) const {
    if (call_.outputs.size() == size_t(workspace_.size())) return call_.outputs[member];
    return !call_.outputs.empty() && member == call_.signature.root ? call_.outputs[0] : Block{};
  }

  void stage(size_t round) {
    const size_t stride = lane(call_.signature);
    for (int index = 0; index < std::ssize(call_.inputs); ++index) {
      if (personal_ && index == workspace_.me()) continue;
      const Block piece = clip(call_.inputs[index], round * stride, stride);
      copy_bytes(personal_ ? workspace_.lane_to(index, stride) : workspace_.next(stride),
                 piece.data(), piece.size());
    }
  }

  void collect(size_t round) {
    const size_t index = personal_ ? workspace_.me() : 0;
    const size_t total = call_.signature.bytes() * call_.outputs.size();
    // Starting at our own block spreads the readers over the senders.
    for (int step = 0, member = workspace_.me(); step < workspace_.size();
         ++step, member = member + 1 == workspace_.size() ? 0 : member + 1) {
      const Block output = output_from(member);
      if (output.empty()) continue;
      const Signature& theirs = workspace_.signature(member);
      if (member == workspace_.me()) {
        const Block input = call_.inputs[index];
        // Along with the staging, while that piece of the input is in cache.
        const size_t stride = theirs.flags == 0 ? lane(theirs) : output.size();
        const Block piece = clip(output, round * stride, stride);
        if (input.data() != output.data() && !piece.empty())
          copy_piece(piece.data(), input.data() + round * stride, piece.size(), total);
      } else if (theirs.flags == 0) {
        const size_t stride = lane(theirs);
        const Block piece = clip(output, round * stride, stride);
        copy_piece(
            piece.data(),
            personal_ ? workspace_.lane_from(member, stride) : workspace_.posted(member, stride),
            piece.size(), total);
      } else if (round == 0) {
        const Location source = posted_location(workspace_, member, index, blocks_);
        if (const int code = workspace_.peer(member).read(source, 0, output))
          workspace_.fail_copy(member, code);
      }
    }
  }

  Workspace& workspace_;
  const Collective& call_;
  const bool personal_;  // Each member gets a block of its own.
  const size_t blocks_;  // How many each sender has.
};

// A pair's broadcast or gather moves one block, and both sides copy a message at once.
void exchange_as_message(Workspace& workspace, const Collective& call) {
  workspace.open(call.signature);
  const int me = workspace.me(), other = 1 - me;
  const bool gathers = call.signature.kind == Kind::gather, receives = !call.outputs.empty();
  const Block block = receives ? call.outputs[gathers ? other : 0] : call.inputs[0];
  if (workspace.peer(other).copies_directly()) note_transfer(workspace.caller(), block);
  const RunningCall running = workspace.running_call();
  Transfers transfers(running, kBlockTag);
  receives ? transfers.receive(workspace.rank_of(other), block)
           : transfers.send(workspace.rank_of(other), block);
  transfers.start();
  if (gathers) {
    // After this round the message has been announced. The root answers, so that the sender can
    // work on it while the root copies its own block.
    workspace.sync();
    if (const Block own = call.inputs[0]; receives && own.data() != call.outputs[me].data()) {
      running.control.progress().poll(workspace.caller());
      copy_piece(call.outputs[me].data(), own.data(), own.size(), 2 * own.size());
    }
  }
  transfers.finish();
}

}  // namespace

void exchange(Workspace& workspace, const Collective& call) {
  const Signature& signature = call.signature;
  const Tuning& tuning = workspace.tuning();
  const bool is_message =
      workspace.size() == 2 &&
      (signature.kind == Kind::broadcast ? signature.bytes() > tuning.eager_bytes
       : signature.kind == Kind::gather  ? signature.bytes() >= 2 * tuning.direct_bytes
                                         : false);
  if (is_message) return exchange_as_message(workspace, call);
  Exchange(workspace, call).run();
}

}  // namespace mesh
