// all_reduce and reduce. Every algorithm reduces the members in order, so all give the same bits.

#include "collective/shm/algorithms.h"

namespace mesh {
namespace {

class AllReduce {
 public:
  AllReduce(Workspace& workspace, const Collective& call)
      : workspace_(workspace),
        call_(call),
        input_(call.inputs[0]),
        output_(call.outputs.empty() ? Block{} : call.outputs[0]),
        members_(workspace.size()),
        me_(workspace.me()) {}

  void run() {
    Signature own = call_.signature;
    const Tuning& tuning = workspace_.tuning();
    const bool in_place = call_.outputs.empty() || output_.data() == input_.data();
    if (input_.size() >= tuning.shared_bytes && in_place && all_shared(workspace_, call_.inputs)) {
      own.flags = kPostsLocations | (workspace_.caller().has_timeout() ? kHasTimeout : 0);
      workspace_.open_to_writes = !workspace_.caller().has_timeout();
      post_locations(workspace_, call_.inputs);
    } else {
      stage(0);
    }
    workspace_.open(own);

    const int sharing = count_with_flag(workspace_, kPostsLocations);
    if (sharing == members_) return in_shared_buffers();
    if (sharing != 0) stage(0), workspace_.sync();
    is_small() ? in_one_round() : is_pair_reduce() ? at_root() : in_slices();
  }

 private:
  // Reducing everything on every member saves a round, which outweighs the extra reading.
  bool is_small() const {
    return input_.size() <= workspace_.capacity() &&
           input_.size() * (members_ - 1) <= workspace_.tuning().slice_bytes;
  }

  // With one sender, that copies while the root reduces, and no result has to travel.
  bool is_pair_reduce() const { return members_ == 2 && call_.signature.root >= 0; }

  // There are several pieces, so that the two work at the same time.
  size_t pair_stride() const {
    const size_t piece = round_up(input_.size() / 8, kCacheLine);
    return std::min(workspace_.lane_capacity(),
                    std::max<size_t>(piece, workspace_.tuning().frame_bytes));
  }

  // Each member reduces one slice of the tensor.
  size_t slice_bytes() const { return round_up(divide_up(input_.size(), members_), kCacheLine); }
  Block slice(Block whole, int member) const {
    return clip(whole, member * slice_bytes(), slice_bytes());
  }
  size_t lane() const { return stride_for(slice_bytes(), workspace_.lane_capacity()); }

  void reduce(int target_count, size_t bytes) {
    call_.kernel({workspace_.targets.data(), target_count, workspace_.sources.data(), members_,
                  bytes / size_of(call_.signature.dtype), call_.divisor_for(members_)});
  }

  void stage(size_t chunk) {
    if (is_small()) return copy_bytes(workspace_.next(input_.size()), input_.data(), input_.size());
    if (is_pair_reduce()) {
      const size_t stride = pair_stride();
      const Block piece = clip(input_, chunk * stride, stride);
      if (me_ != call_.signature.root)
        copy_bytes(workspace_.lane_to(1 - me_, stride), piece.data(), piece.size());
      return;
    }
    const size_t stride = lane();
    for (int member = 0; member < members_; ++member) {
      const Block piece = clip(slice(input_, member), chunk * stride, stride);
      if (member != me_) copy_bytes(workspace_.lane_to(member, stride), piece.data(), piece.size());
    }
  }

  void in_one_round() {
    if (output_.empty()) return;
    for (int member = 0; member < members_; ++member) {
      workspace_.sources[member] =
          member == me_ ? input_.data() : workspace_.posted(member, input_.size());
    }
    workspace_.targets[0] = output_.data();
    reduce(1, input_.size());
  }

  void at_root() {
    const size_t stride = pair_stride();
    for (size_t chunk = 0;;) {
      if (const Block piece = clip(output_, chunk * stride, stride); !piece.empty()) {
        workspace_.sources[me_] = input_.data() + chunk * stride;
        workspace_.sources[1 - me_] = workspace_.lane_from(1 - me_, stride);
        workspace_.targets[0] = piece.data();
        reduce(1, piece.size());
      }
      if (++chunk * stride >= input_.size()) return;
      stage(chunk);
      workspace_.sync();
    }
  }

  // Two rounds per chunk: inputs go out through the lanes, and results come back in the same ones.
  void in_slices() {
    const size_t stride = lane();
    const int root = call_.signature.root;
    for (size_t chunk = 0;;) {
      const Block own = clip(slice(input_, me_), chunk * stride, stride);
      int targets = 0;
      for (int member = 0; member < members_; ++member) {
        workspace_.sources[member] =
            member == me_ ? own.data() : workspace_.lane_from(member, stride);
        if (root >= 0 && member != root) continue;
        workspace_.targets[targets++] =
            member == me_ ? clip(slice(output_, me_), chunk * stride, stride).data()
                          : workspace_.lane_to(member, stride);
      }
      reduce(targets, own.size());
      workspace_.sync();

      const bool last = ++chunk * stride >= slice_bytes();
      for (int member = 0; member < members_; ++member) {
        const Block piece = clip(slice(output_, member), (chunk - 1) * stride, stride);
        if (member != me_)
          copy_bytes(piece.data(), workspace_.lane_from(member, stride), piece.size());
      }
      if (last) return;
      stage(chunk);
      workspace_.sync();
    }
  }

  // All buffers come from mon.empty, so nothing is staged.
  void in_shared_buffers() {
    std::vector<std::byte*>& buffers = workspace_.buffers;
    for (int member = 0; member < members_; ++member) {
      buffers[member] =
          member == me_ ? input_.data()
                        : workspace_.peer(member).heap().at(
                              posted_location(workspace_, member, 0, 1).heap_offset, input_.size());
    }
    const int root = call_.signature.root;
    const bool pushes = count_with_flag(workspace_, kHasTimeout) == 0;
    if (!pushes && root >= 0) {
      // Only the root's buffer may change, and nobody else may write it.
      if (root == me_) reduce_shared(0, input_.size(), root, root + 1);
    } else if (pushes) {
      // In chunks, because a member that is interrupted waits for the current one.
      const Block own = slice(input_, me_);
      for (size_t done = 0; done < own.size(); done += workspace_.tuning().chunk_bytes) {
        const Block piece = clip(own, done, workspace_.tuning().chunk_bytes);
        workspace_.begin_writing();
        reduce_shared(piece.data() - input_.data(), piece.size(), std::max(root, 0),
                      root < 0 ? members_ : root + 1);
        workspace_.end_writing();
      }
    } else {
      if (const Block own = slice(input_, me_); !own.empty())
        reduce_shared(own.data() - input_.data(), own.size(), me_, me_ + 1);
      workspace_.sync();
      for (int member = 0; member < members_; ++member) {
        const Block piece = slice(output_, member);
        if (member != me_ && !piece.empty())
          copy_bytes(piece.data(), buffers[member] + member * slice_bytes(), piece.size());
      }
    }
    workspace_.sync_after_direct_reads();
  }

  // Reduces a range of the shared buffers into those of the members [first, last).
  void reduce_shared(size_t offset, size_t bytes, int first, int last) {
    for (int member = 0; member < members_; ++member)
      workspace_.sources[member] = workspace_.buffers[member] + offset;
    for (int member = first; member < last; ++member)
      workspace_.targets[member - first] = workspace_.buffers[member] + offset;
    reduce(last - first, bytes);
  }

  Workspace& workspace_;
  const Collective& call_;
  const Block input_;
  const Block output_;
  const int members_;
  const int me_;
};

}  // namespace

void all_reduce(Workspace& workspace, const Collective& call) { AllReduce(workspace, call).run(); }

}  // namespace mesh
