#include "device/cuda/staging.h"

namespace mesh {

Staging::Staging(Gpu& gpu, std::shared_ptr<void> page_owner, std::byte* page)
    : gpu_(gpu),
      page_owner_(std::move(page_owner)),
      control_(reinterpret_cast<StagingControl*>(page)),
      pinned_(gpu, {page, kPage}) {}

void Staging::set_on(GpuStream stream, int counter, uint32_t value) const {
  gpu_.call("signal from a stream", &cu::Driver::cuStreamWriteValue32, stream,
            pinned_.address_of(&control_->counters[counter]), value, cu::kWriteAfterFence);
}

void Staging::await_on(GpuStream stream, int counter, uint32_t value) const {
  gpu_.call("make a stream wait", &cu::Driver::cuStreamWaitValue32, stream,
            pinned_.address_of(&control_->counters[counter]), value, cu::kWaitAtLeast);
}

OwnStaging::OwnStaging(Gpu& gpu, Arena& arena, size_t bytes,
                       std::vector<std::shared_ptr<ShmConnection>> readers)
    : OwnStaging(gpu, arena.allocate(kPage), bytes) {
  readers_ = std::move(readers);
}

OwnStaging::OwnStaging(Gpu& gpu, const std::shared_ptr<Arena::Allocation>& page, size_t bytes)
    : Staging(gpu, page, page->block.data()), address_(page->offset), memory_(gpu, bytes) {
  block_ = memory_.block();
  control_->ticket = memory_.share();
  control_->available.store(true);
}

bool OwnStaging::close() {
  // Sequentially consistent, as in PeerStaging: a reader sees this, or we see its mark.
  control_->available.store(false);
  for (size_t reader = 0; reader < readers_.size(); ++reader) {
    if (control_->opened_by[reader].load() && readers_[reader]->process_exists()) return false;
  }
  return true;
}

PeerStaging::PeerStaging(Gpu& gpu, const std::shared_ptr<ShmConnection>& owner, int owner_rank,
                         uint64_t address, size_t bytes, int reader)
    : Staging(gpu, owner, owner->arena().at(round_down(address, kPage), kPage)), reader_(reader) {
  control_->opened_by[reader].store(true);
  try {
    if (!control_->available.load() || !owner->process_exists() || control_->ticket.bytes != bytes)
      throw Error(Failure::peer_died, concat("rank ", owner_rank, " has left, with its GPU memory"),
                  owner_rank);
    memory_.emplace(gpu, control_->ticket, concat("rank ", owner_rank));
  } catch (const Error&) {
    close();
    throw;
  }
  block_ = memory_->block();
}

void PeerStaging::close() {
  memory_.reset();
  control_->opened_by[reader_].store(false);
}

}  // namespace mesh
