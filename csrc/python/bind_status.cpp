#include <pybind11/stl.h>
#include <unistd.h>

#include "diagnostics/job_status.h"
#include "python/bindings.h"

namespace mesh {
namespace {

namespace py = pybind11;
using namespace py::literals;

// Text that was cut short may end inside a character.
py::object decode(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "replace");
}

py::dict to_dict(int rank, const Sample& sample) {
  py::list waits;
  for (const Sample::Wait& wait : sample.waits) {
    waits.append(py::dict("description"_a = decode(wait.description), "for"_a = wait.ranks,
                          "seconds"_a = to_seconds(wait.waited)));
  }
  return py::dict("rank"_a = rank, "host"_a = decode(sample.host),
                  "bytes_moved"_a = sample.bytes_moved, "last_call"_a = decode(sample.last_call),
                  "waits"_a = waits);
}

// None for a rank that is starting, has shut down, or runs a mesh with another layout.
py::object read_status(int fd) {
  const auto copy = std::make_unique<RankStatus>();
  const RankStatus& status = *copy;
  if (pread(fd, static_cast<void*>(copy.get()), sizeof status, RankStatus::kOffset) !=
          sizeof status ||
      status.layout != sizeof status || status.has_left.load())
    return py::none();
  return py::dict("job"_a = py::str("{:08x}").format(status.job),
                  "world_size"_a = status.world_size, "spans_hosts"_a = status.spans_hosts,
                  **to_dict(status.rank, take_sample(status)));
}

py::object read_job_status(int fd, uint64_t ticket) {
  static constexpr const char* kReasons[] = {"shut_down", "gone", "silent", "host_silent"};
  const std::optional<JobStatus> job = JobStatus::read(fd, ticket);
  if (!job) return py::none();
  py::list ranks, absent;
  for (const auto& [rank, sample] : job->samples) {
    ranks.append(py::dict("pid"_a = sample.pid, "is_stopped"_a = sample.is_stopped,
                          **to_dict(rank, sample)));
  }
  for (const auto& [rank, why] : job->absent) {
    absent.append(
        py::dict("rank"_a = rank, "host"_a = decode(why.host), "reason"_a = kReasons[why.reason]));
  }
  return py::make_tuple(ranks, absent);
}

}  // namespace

void bind_status(py::module_& module) {
  module.def("read_status", &read_status);
  module.def("request_job_status", &JobStatus::request);
  module.def("read_job_status", &read_job_status);
}

}  // namespace mesh
