#include "base/call_kind.h"

#include <iterator>

namespace mesh {

const char* name_of(Kind kind) {
  constexpr const char* kNames[] = {"barrier", "broadcast",      "all_reduce",
                                    "reduce",  "all_gather",     "gather",
                                    "scatter", "reduce_scatter", "all_to_all"};
  return static_cast<size_t>(kind) < std::size(kNames) ? kNames[static_cast<size_t>(kind)]
                                                       : "an unknown collective";
}

const char* name_of(Purpose purpose) {
  constexpr const char* kNames[] = {"",
                                    "broadcast_object_list",
                                    "all_gather_object",
                                    "gather_object",
                                    "scatter_object_list",
                                    "sparse all_reduce",
                                    "distribute",
                                    "backward",
                                    "join"};
  return static_cast<size_t>(purpose) < std::size(kNames) ? kNames[static_cast<size_t>(purpose)]
                                                          : "an unknown call";
}

}  // namespace mesh
