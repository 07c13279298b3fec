#pragma once

#include <cstdint>

namespace mesh {

enum class Kind : uint8_t {
  barrier,
  broadcast,
  all_reduce,
  reduce,
  all_gather,
  gather,
  scatter,
  reduce_scatter,
  all_to_all,
};

// The call that a collective is one step of. Members with different purposes disagree.
enum class Purpose : uint8_t {
  none,
  broadcast_object_list,
  all_gather_object,
  gather_object,
  scatter_object_list,
  sparse_all_reduce,
  distribute,
  gradient_sync,
  join,
};

const char* name_of(Kind kind);
const char* name_of(Purpose purpose);

}  // namespace mesh
