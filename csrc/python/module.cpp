#include "python/bindings.h"

PYBIND11_MODULE(_C, module) {
  mesh::bind_errors(module);
  mesh::bind_scopes(module);
  mesh::bind_engine(module);
  mesh::bind_work(module);
  mesh::bind_messages(module);
  mesh::bind_collectives(module);
  mesh::bind_signals(module);
  mesh::bind_tensors(module);
  mesh::bind_connections(module);
  mesh::bind_gpu(module);
  mesh::bind_rdma(module);
  mesh::bind_weights(module);
  mesh::bind_status(module);
  mesh::bind_backend(module);
  mesh::bind_objects(module);
  mesh::bind_benchmark(module);
}
