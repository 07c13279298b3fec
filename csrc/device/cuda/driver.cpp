#include "device/cuda/driver.h"

#include "base/shared_library.h"

namespace mesh::cu {
namespace {

[[noreturn]] void fail_call(const Driver& table, Result result, const char* doing) {
  const char* text = nullptr;
  table.cuGetErrorString(result, &text);
  fail(Failure::other, "could not ", doing, ": ", text ? text : "unknown", " (CUDA error ", result,
       ")",
       result == kOutOfMemory ? ". The GPU's memory is full; torch.cuda.empty_cache() may help"
                              : "");
}

Driver load_driver() {
  const SharedLibrary library("libcuda.so.1",
                              "GPU tensors need NVIDIA's driver, for CUDA 12 or later");
  Driver table;
#define MESH_FIND(name, symbol, ...) library.find(table.name, #symbol);
  MESH_CUDA_FUNCTIONS(MESH_FIND)
#undef MESH_FIND
  if (const Result result = table.cuInit(0)) fail_call(table, result, "start the CUDA driver");
  return table;
}

}  // namespace

const Driver& driver() {
  static const Driver table = load_driver();
  return table;
}

void check(Result result, const char* doing) {
  if (result != kSuccess) fail_call(driver(), result, doing);
}

}  // namespace mesh::cu
