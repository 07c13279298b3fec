#include "device/nccl/library.h"

#include "base/shared_library.h"

namespace mesh::nccl {
namespace {

Library load_library() {
  constexpr const char* kAdvice =
      "Between GPUs mesh needs NCCL 2.26.2 or later, which comes with torch's CUDA builds";
  const SharedLibrary file("libnccl.so.2", kAdvice);
  Library table;
#define MESH_FIND(name, ...) file.find(table.name, #name);
  MESH_NCCL_FUNCTIONS(MESH_FIND)
#undef MESH_FIND
  table.ncclGetVersion(&table.version);
  if (table.version < kOldestVersion)
    fail(Failure::other, "NCCL is too old: its version is ", table.version, ". ", kAdvice);
  if (table.version >= kFirstWithRevoke) file.find(table.ncclCommRevoke, "ncclCommRevoke");
  return table;
}

}  // namespace

const Library& library() {
  static const Library table = load_library();
  return table;
}

}  // namespace mesh::nccl
