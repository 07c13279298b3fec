#include "device/cuda/staging.h"

namespace mesh {
namespace {

template <class Contents>
Contents* page_of(ShmConnection& owner, uint64_t address) {
  return reinterpret_cast<Contents*>(owner.arena().at(round_down(address, kPage), kPage));
}

}  // namespace

StreamCounters::StreamCounters(Gpu& gpu, const std::shared_ptr<Arena::Allocation>& page)
    : gpu_(gpu),
      page_owner_(page),
      address_(page->offset),
      counters_(reinterpret_cast<Counter*>(page->block.data())),
      pinned_(gpu, page->block) {}

StreamCounters::StreamCounters(Gpu& gpu, const std::shared_ptr<ShmConnection>& owner,
                               uint64_t address)
    : gpu_(gpu),
      page_owner_(owner),
      address_(address),
      counters_(page_of<Counter>(*owner, address)),
      pinned_(gpu, {reinterpret_cast<std::byte*>(counters_), kPage}) {}

void StreamCounters::set_on(GpuStream stream, int counter, uint32_t value) const {
  gpu_.call("signal from a stream", &cu::Driver::cuStreamWriteValue32, stream,
            pinned_.address_of(&counters_[counter]), value, cu::kWriteAfterFence);
}

void StreamCounters::await_on(GpuStream stream, int counter, uint32_t value) const {
  gpu_.call("make a stream wait", &cu::Driver::cuStreamWaitValue32, stream,
            pinned_.address_of(&counters_[counter]), value, cu::kWaitAtLeast);
}

uint64_t OwnStaging::share() {
  if (!control().available.load()) {
    control().ticket = memory_.share();
    control().available.store(true);
  }
  return page_->offset;
}

bool OwnStaging::close(const Readers& readers) {
  // Sequentially consistent, as in PeerStaging: a reader sees this, or we see its mark.
  control().available.store(false);
  for (size_t reader = 0; reader < readers.size(); ++reader) {
    if (control().opened_by[reader].load() && readers[reader]->process_exists()) return false;
  }
  return true;
}

PeerStaging::PeerStaging(Gpu& gpu, std::shared_ptr<ShmConnection> owner, int owner_rank,
                         uint64_t address, size_t reader)
    : owner_(std::move(owner)),
      control_(*page_of<StagingControl>(*owner_, address)),
      reader_(reader % kMostLocalRanks) {
  control_.opened_by[reader_].store(true);
  try {
    if (!control_.available.load() || !owner_->process_exists())
      throw Error(Failure::peer_died, concat("rank ", owner_rank, " has left, with its GPU memory"),
                  owner_rank);
    memory_.emplace(gpu, control_.ticket, concat("rank ", owner_rank));
  } catch (const Error&) {
    close();
    throw;
  }
}

void PeerStaging::close() {
  memory_.reset();
  control_.opened_by[reader_].store(false);
}

}  // namespace mesh
