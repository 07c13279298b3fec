#include <pybind11/stl.h>
#include <unistd.h>

#include "python/bindings.h"
#include "transport/shm/shm_connection.h"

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
  const auto state = std::make_unique<RankState>();
  if (pread(fd, static_cast<void*>(state.get()), sizeof *state, 0) != sizeof *state)
    return py::none();
  const RankStatus& status = state->status;
  if (status.layout != sizeof status || state->fate.load() != PeerState::alive) return py::none();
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
