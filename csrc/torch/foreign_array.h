#pragma once

// Arrays of other libraries, which come through Python's buffer protocol or through DLPack.

#include <Python.h>

#include <optional>

#include "base/dtype.h"

namespace mesh {

std::optional<DType> dtype_of_buffer(const Py_buffer& view);

// Refuses an array whose memory is not all of its value, such as NumPy's masked one.
void require_plain_array(PyObject* array, const char* name);

// A new reference to a DLPack capsule of an array in host memory, or null for any other device.
// torch would ignore the capsule's flags and cannot take negative strides, so this refuses those.
PyObject* checked_host_capsule(PyObject* array, bool writes, const char* name);

[[noreturn]] void fail_read_only(const char* name);

}  // namespace mesh
