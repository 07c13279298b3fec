#include "diagnostics/job_status.h"

#include <sys/mman.h>
#include <unistd.h>

#include <memory>

namespace mesh {
namespace {

std::shared_ptr<RankStatus> map_status(int arena) {
  constexpr size_t kBytes = RankStatus::kOffset + sizeof(RankStatus);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, arena, 0);
  if (memory == MAP_FAILED) fail_system("map a rank's status");
  return {reinterpret_cast<RankStatus*>(static_cast<std::byte*>(memory) + RankStatus::kOffset),
          [memory](RankStatus*) { munmap(memory, kBytes); }};
}

}  // namespace

std::string JobStatus::encode() const {
  Encoder out;
  mesh::encode(samples, out);
  out.put_count(absent.size());
  for (const auto& [rank, why] : absent) out.put(rank).put(why.reason).put_text(why.host);
  return std::move(out.bytes);
}

uint64_t JobStatus::request(int arena) {
  const auto status = map_status(arena);
  const uint64_t ticket = status->latest_ticket.fetch_add(1) + 1;
  status->monitor_bell.ring();
  return ticket;
}

std::optional<JobStatus> JobStatus::read(int arena, uint64_t ticket) {
  const auto status = map_status(arena);
  const uint64_t answered = status->answered_ticket.load();
  if (answered < ticket) return std::nullopt;
  std::string bytes(status->answer_bytes.load(), 0);
  const auto offset = static_cast<off_t>(status->answer_offset.load());
  if (pread(arena, bytes.data(), bytes.size(), offset) != std::ssize(bytes) ||
      status->answered_ticket.load() != answered)
    return std::nullopt;
  Decoder in(bytes, status->world_size);
  JobStatus job{decode_samples(in), {}};
  for (size_t count = in.get_count(); count > 0; --count) {
    Absent& why = job.absent[in.get_rank()];
    why.reason = in.get_up_to(Absent::host_silent);
    why.host = in.get_text();
  }
  return job;
}

}  // namespace mesh
