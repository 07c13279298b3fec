#pragma once

#include <Python.h>

#include "transport/tcp/bridge.h"

namespace mesh {

// `connect(rank, size, all_gather)` returns a Gloo backend. It is made in Python, because
// torch's wheels lack Gloo's headers.
BridgeFactory gloo_bridges(PyObject* connect);

}  // namespace mesh
