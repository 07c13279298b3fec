#include <pybind11/stl.h>
#include <unistd.h>

#include "diagnostics/status.h"
#include "python/bindings.h"

namespace mesh {
namespace {

namespace py = pybind11;
using namespace py::literals;

// Text that was cut short may end inside a character.
py::object decode(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "replace");
}

// None for a rank that is starting, has shut down, or runs a mesh with another layout.
py::object read_status(int fd) {
  const auto copy = std::make_unique<RankStatus>();
  const RankStatus& status = *copy;
  if (pread(fd, static_cast<void*>(copy.get()), sizeof status, RankStatus::kOffset) !=
          sizeof status ||
      status.layout != sizeof status || status.has_left.load())
    return py::none();
  py::list waits;
  for (const ShownWait& wait : status.waits()) {
    waits.append(py::dict("description"_a = decode(wait.describe()), "for"_a = wait.awaited(),
                          "seconds"_a = to_seconds(Clock::now() - wait.since)));
  }
  return py::dict("job"_a = py::str("{:08x}").format(status.job), "rank"_a = status.rank,
                  "world_size"_a = status.world_size, "bytes_moved"_a = status.bytes_moved.load(),
                  "last_call"_a = status.describe_last_call(), "waits"_a = waits);
}

}  // namespace

void bind_status(py::module_& module) { module.def("read_status", &read_status); }

}  // namespace mesh
