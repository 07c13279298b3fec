#include "transport/ucx/ucp_library.h"

#include "base/shared_library.h"

namespace mesh::ucp {
namespace {

Library load_library() {
  constexpr const char* kAdvice =
      "MESH_TRANSPORT=ucx needs UCX 1.10 or later on every host. Install it (apt install libucx0), "
      "or add its folder to LD_LIBRARY_PATH, or set MESH_TRANSPORT=tcp";
  const SharedLibrary file("libucp.so.0", kAdvice);
  Library table;
#define MESH_FIND(name, ...) file.find(table.name, #name);
  MESH_UCP_FUNCTIONS(MESH_FIND)
#undef MESH_FIND
  auto& [major, minor, release] = table.version;
  table.ucp_get_version(&major, &minor, &release);
  if (major == 1 && minor < kOldestMinorVersion)
    fail(Failure::other, "UCX is too old: its version is 1.", minor, ". ", kAdvice);
  return table;
}

}  // namespace

const Library& library() {
  static const Library table = load_library();
  return table;
}

}  // namespace mesh::ucp
