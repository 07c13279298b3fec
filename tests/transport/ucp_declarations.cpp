// Compiles only if mesh's declarations have the ABI of UCX's header.

#include <ucp/api/ucp.h>

#include <type_traits>

#include "transport/ucx/ucp_library.h"

using namespace mesh::ucp;

// Structures are compared field by field below, so here any two pointers fit.
template <class Ours, class Theirs>
constexpr bool fits() {
  if constexpr (std::is_void_v<Ours> || std::is_void_v<Theirs>) {
    return std::is_same_v<Ours, Theirs>;
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
  }
}

template <class Ours, class... OurParameters, class Theirs, class... TheirParameters>
constexpr bool same_abi(Ours (*)(OurParameters...), Theirs (*)(TheirParameters...)) {
  return fits<Ours, Theirs>() && (fits<OurParameters, TheirParameters>() && ...);
}

#define CHECK_FUNCTION(name, ...) static_assert(same_abi(Library{}.name, &name));
MESH_UCP_FUNCTIONS(CHECK_FUNCTION)
#define CHECK_CONSTANT(name, theirs, value) static_assert(name == theirs);
MESH_UCP_CONSTANTS(CHECK_CONSTANT)

#define CHECK_FIELD(Ours, ours, Theirs, theirs)                     \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                fits<decltype(Ours{}.ours), decltype(Theirs{}.theirs)>());
CHECK_FIELD(ContextParams, features, ucp_params_t, features)
CHECK_FIELD(WorkerParams, thread_mode, ucp_worker_params_t, thread_mode)
CHECK_FIELD(EndpointParams, address, ucp_ep_params_t, address)
CHECK_FIELD(EndpointParams, err_mode, ucp_ep_params_t, err_mode)
CHECK_FIELD(EndpointParams, on_error, ucp_ep_params_t, err_handler.cb)
CHECK_FIELD(EndpointParams, argument, ucp_ep_params_t, err_handler.arg)
CHECK_FIELD(ReceiveInfo, length, ucp_tag_recv_info_t, length)
CHECK_FIELD(RequestParams, op_attr_mask, ucp_request_param_t, op_attr_mask)
CHECK_FIELD(RequestParams, flags, ucp_request_param_t, flags)
CHECK_FIELD(RequestParams, on_sent, ucp_request_param_t, cb.send)
CHECK_FIELD(RequestParams, on_received, ucp_request_param_t, cb.recv)
CHECK_FIELD(RequestParams, user_data, ucp_request_param_t, user_data)

static_assert(same_abi(decltype(EndpointParams::on_error){}, ucp_err_handler_cb_t{}));
static_assert(same_abi(decltype(RequestParams::on_sent){}, ucp_send_nbx_callback_t{}));
static_assert(same_abi(decltype(RequestParams::on_received){}, ucp_tag_recv_nbx_callback_t{}));
