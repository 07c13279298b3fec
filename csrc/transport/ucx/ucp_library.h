#pragma once

// The part of UCX's UCP interface that mesh uses, declared here so that building needs no UCX.
// tests/transport/ucp_declarations.cpp compares this with ucp.h.
//
// UCP reads only the fields that a structure's mask names, so later fields are left out.

#include <cstddef>
#include <cstdint>
#include <cstdio>

struct ucp_context;
struct ucp_config;
struct ucp_worker;
struct ucp_ep;
struct ucp_address;

namespace mesh::ucp {

using Status = int8_t;
using Tag = uint64_t;

inline constexpr unsigned kOldestMinorVersion = 10;  // Of UCX 1.

// (our name, ucp.h's, value)
#define MESH_UCP_CONSTANTS(_)                                 \
  _(kOk, UCS_OK, 0)                                           \
  _(kLastError, UCS_ERR_LAST, -100)                           \
  _(kFieldFeatures, UCP_PARAM_FIELD_FEATURES, 1)              \
  _(kFeatureTag, UCP_FEATURE_TAG, 1)                          \
  _(kFeatureWakeUp, UCP_FEATURE_WAKEUP, 16)                   \
  _(kFieldThreadMode, UCP_WORKER_PARAM_FIELD_THREAD_MODE, 1)  \
  _(kThreadsSerialized, UCS_THREAD_MODE_SERIALIZED, 1)        \
  _(kFieldAddress, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, 1)      \
  _(kFieldErrorMode, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, 2) \
  _(kFieldErrorHandler, UCP_EP_PARAM_FIELD_ERR_HANDLER, 4)    \
  _(kReportPeerErrors, UCP_ERR_HANDLING_MODE_PEER, 1)         \
  _(kFieldCallback, UCP_OP_ATTR_FIELD_CALLBACK, 2)            \
  _(kFieldUserData, UCP_OP_ATTR_FIELD_USER_DATA, 4)           \
  _(kFieldFlags, UCP_OP_ATTR_FIELD_FLAGS, 16)                 \
  _(kAlwaysCallBack, UCP_OP_ATTR_FLAG_NO_IMM_CMPL, 1 << 16)   \
  _(kCloseByForce, UCP_EP_CLOSE_FLAG_FORCE, 1)

#define MESH_DECLARE(name, theirs, value) inline constexpr int name = value;
MESH_UCP_CONSTANTS(MESH_DECLARE)
#undef MESH_DECLARE

struct ContextParams {
  uint64_t field_mask;
  uint64_t features;
};

struct WorkerParams {
  uint64_t field_mask;
  int thread_mode;
};

struct EndpointParams {
  uint64_t field_mask;
  const ucp_address* address;
  int err_mode;
  void (*on_error)(void* argument, ucp_ep*, Status);
  void* argument;
};

struct ReceiveInfo {
  Tag sender_tag;
  size_t length;
};

struct RequestParams {
  uint32_t op_attr_mask = 0;
  uint32_t flags = 0;
  void* request = nullptr;
  union {
    void (*on_sent)(void* request, Status, void* user_data) = nullptr;
    void (*on_received)(void* request, Status, const ReceiveInfo*, void* user_data);
  };
  uint64_t datatype = 0;
  void* user_data = nullptr;
};

// (name, result, parameters)
#define MESH_UCP_FUNCTIONS(_)                                                              \
  _(ucp_get_version, void, unsigned*, unsigned*, unsigned*)                                \
  _(ucs_status_string, const char*, Status)                                                \
  _(ucp_init_version, Status, unsigned, unsigned, const ContextParams*, const ucp_config*, \
    ucp_context**)                                                                         \
  _(ucp_cleanup, void, ucp_context*)                                                       \
  _(ucp_context_print_info, void, ucp_context*, FILE*)                                     \
  _(ucp_worker_create, Status, ucp_context*, const WorkerParams*, ucp_worker**)            \
  _(ucp_worker_destroy, void, ucp_worker*)                                                 \
  _(ucp_worker_get_address, Status, ucp_worker*, ucp_address**, size_t*)                   \
  _(ucp_worker_release_address, void, ucp_worker*, ucp_address*)                           \
  _(ucp_worker_get_efd, Status, ucp_worker*, int*)                                         \
  _(ucp_worker_arm, Status, ucp_worker*)                                                   \
  _(ucp_worker_progress, unsigned, ucp_worker*)                                            \
  _(ucp_ep_create, Status, ucp_worker*, const EndpointParams*, ucp_ep**)                   \
  _(ucp_ep_close_nbx, void*, ucp_ep*, const RequestParams*)                                \
  _(ucp_tag_send_nbx, void*, ucp_ep*, const void*, size_t, Tag, const RequestParams*)      \
  _(ucp_tag_recv_nbx, void*, ucp_worker*, void*, size_t, Tag, Tag, const RequestParams*)   \
  _(ucp_tag_probe_nb, void*, ucp_worker*, Tag, Tag, int, ReceiveInfo*)                     \
  _(ucp_request_cancel, void, ucp_worker*, void*)                                          \
  _(ucp_request_free, void, void*)

struct Library {
#define MESH_DECLARE(name, result, ...) result (*name)(__VA_ARGS__) = nullptr;
  MESH_UCP_FUNCTIONS(MESH_DECLARE)
#undef MESH_DECLARE
  unsigned version[3] = {};
};

// Loads UCX at the first call. Throws if it is missing or too old.
const Library& library();

// A call that starts an operation returns null if that is done, a request, or an error.
inline bool is_error(const void* result) {
  return reinterpret_cast<uintptr_t>(result) >= static_cast<uintptr_t>(kLastError);
}

}  // namespace mesh::ucp
