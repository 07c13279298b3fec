// The shared memory of a WeightStore, and the copies into it and out of it.

#include <pybind11/stl.h>

#include "kernels/parallel_copy.h"
#include "python/bindings.h"
#include "python/rdma_handles.h"
#include "torch/python_caller.h"
#include "torch/tensor_list.h"
#include "weights/extent.h"
#include "weights/file_locks.h"
#include "weights/file_server.h"
#include "weights/shared_log.h"

namespace mesh {
namespace {

namespace py = pybind11;

using ExtentPtr = std::shared_ptr<Extent>;

struct SharedFile {
  std::shared_ptr<const Descriptor> descriptor;
};

SharedFile to_shared_file(Descriptor file) {
  return {std::make_shared<Descriptor>(std::move(file))};
}

// The contiguous copies between a state's tensors and a version's extents.
class CopyPlan {
 public:
  // These are the tensor's index and an offset in it, the same for the extent, and the bytes.
  using Step = std::array<size_t, 5>;

  explicit CopyPlan(std::vector<Step> steps) : steps_(std::move(steps)) {}

  void run(const TensorList& tensors, const std::vector<ExtentPtr>& extents, bool into_tensors,
           int threads) const {
    std::vector<CopyPiece> pieces;
    pieces.reserve(steps_.size());
    size_t total = 0;
    for (const auto& [tensor, tensor_offset, extent, extent_offset, bytes] : steps_) {
      const Block own = clip(tensors.block(tensor), tensor_offset, bytes);
      const Block stored =
          extents.at(extent) ? clip(extents[extent]->data(), extent_offset, bytes) : Block();
      if (own.size() != bytes || stored.size() != bytes)
        fail(Failure::other, "a piece of a version lies outside its memory");
      pieces.push_back(into_tensors ? CopyPiece{own.data(), stored.data(), bytes}
                                    : CopyPiece{stored.data(), own.data(), bytes});
      total += bytes;
    }
    PythonCaller caller;
    caller.before_copy(total);
    copy_in_parallel(std::move(pieces), threads);
  }

 private:
  const std::vector<Step> steps_;
};

TensorList to_tensor_list(const py::list& values, const py::list& keys, bool is_output) {
  const auto name_of = [&](size_t index) { return std::string(py::repr(keys[index])); };
  std::vector<at::TensorBase> tensors;
  tensors.reserve(values.size());
  for (const py::handle value : values) {
    const Array array(value.ptr());
    if (!array.tensor) {
      fail(Failure::bad_type, name_of(tensors.size()), " is no tensor, but of the type ",
           Py_TYPE(value.ptr())->tp_name);
    }
    tensors.push_back(*array.tensor);
  }
  return {std::move(tensors), is_output ? Use::write : Use::read, name_of};
}

py::tuple to_python_tail(const SharedLog::Tail& tail) {
  return py::make_tuple(tail.begin, py::bytes(tail.bytes));
}

void bind_shared_files(py::module_& module) {
  py::class_<SharedFile>(module, "SharedFile")
      .def(py::init([] { return to_shared_file(create_shared_file("mesh-weights")); }))
      .def_static("for_log", [] { return to_shared_file(SharedLog::create_file()); })
      .def("fileno", [](const SharedFile& self) { return self.descriptor->get(); })
      .def("commit",
           [](const SharedFile& self, uint64_t offset, uint64_t bytes) {
             static const bool is_limited = commit_is_limited();
             if (is_limited) commit_pages(self.descriptor->get(), offset, bytes);
           })
      .def("free",
           [](const SharedFile& self, uint64_t offset, uint64_t bytes) {
             PythonCaller caller;
             caller.release();
             free_pages(*self.descriptor, offset, bytes);
           })
      .def("expose", [](const SharedFile& self, const RdmaServicePtr& service, uint64_t id) {
        return std::make_unique<Exposure>(service, id,
                                          std::make_shared<FileWindow>(self.descriptor));
      });
  py::class_<FileLocks>(module, "FileLocks")
      .def(py::init(
          [](const SharedFile& file) { return std::make_unique<FileLocks>(*file.descriptor); }))
      .def("try_lock", &FileLocks::try_lock)
      .def("unlock", &FileLocks::unlock)
      .def("close", &FileLocks::close)
      .def("is_held_by_another", &FileLocks::is_held_by_another);
  py::class_<FileServer>(module, "FileServer")
      .def(py::init([](int listener, const std::vector<SharedFile>& files) {
        FileServer::Files descriptors;
        for (const SharedFile& file : files) descriptors.push_back(file.descriptor);
        return std::make_unique<FileServer>(Descriptor(listener), std::move(descriptors));
      }))
      .def_static("join",
                  [](const std::string& socket_name, double seconds) {
                    PythonCaller caller;
                    caller.release();
                    return FileServer::join(socket_name, from_seconds(seconds));
                  })
      .def("file", [](const FileServer& self, size_t i) { return SharedFile{self.files().at(i)}; });
}

void bind_shared_log(py::module_& module) {
  py::class_<SharedLog, std::shared_ptr<SharedLog>>(module, "SharedLog")
      .def(py::init(
          [](const SharedFile& file) { return std::make_shared<SharedLog>(file.descriptor); }))
      .def("append", &SharedLog::append)
      .def("trim", &SharedLog::trim)
      .def("read",
           [](const SharedLog& self, uint64_t from) { return to_python_tail(self.read(from)); })
      .def("wait",
           [](SharedLog& self, uint64_t position, double seconds) {
             PythonCaller caller;
             caller.release();
             self.wait(position, from_seconds(seconds));
           })
      .def("expose",
           [](const std::shared_ptr<SharedLog>& self, const RdmaServicePtr& service, uint64_t id) {
             return std::make_unique<Exposure>(service, id, std::make_shared<LogWindow>(self));
           });
  module.def("call_log",
             [](const std::shared_ptr<LinkHandle>& link, uint64_t window, std::string_view records,
                uint64_t trim, uint64_t from, std::string_view last_record) {
               std::string request = LogWindow::make_request(records, trim, from, last_record);
               return std::make_unique<TransferHandle>(
                   link, RdmaTransfer::with_text({RdmaVerb::call, window}, std::move(request)), 0);
             });
  module.def("read_log_answer", [](const TransferHandle& call) {
    return to_python_tail(LogWindow::parse_answer(call.result()));
  });
}

// Reads the ranges into the extent, from a window in which they lie `base` bytes further on.
std::unique_ptr<TransferHandle> fetch_into_extent(const ExtentPtr& extent, const ByteRanges& wanted,
                                                  const std::shared_ptr<LinkHandle>& link,
                                                  uint64_t window, uint64_t base) {
  std::vector<ByteRange> there;
  std::vector<Block> here;
  for (const auto [offset, bytes] : wanted.list()) {
    there.push_back({base + offset, bytes});
    here.push_back(clip(extent->data(), offset, bytes));
  }
  return std::make_unique<TransferHandle>(link, RdmaTransfer::get(window, there, std::move(here)),
                                          0, extent);
}

void bind_extents(py::module_& module) {
  py::class_<ByteRanges>(module, "ByteRanges")
      .def(py::init<>())
      .def("add",
           [](ByteRanges& self, uint64_t offset, uint64_t bytes,
              const std::vector<std::pair<uint64_t, uint64_t>>& repeats) {
             std::vector<ByteRanges::Axis> axes;
             for (const auto& [count, stride] : repeats) axes.push_back({count, stride});
             self.add({offset, bytes}, axes);
           })
      .def("split", &ByteRanges::split)
      .def_property_readonly("begin",
                             [](const ByteRanges& self) { return self.list().at(0).offset; })
      .def_property_readonly("bytes", &ByteRanges::bytes);
  py::class_<Extent, ExtentPtr>(module, "Extent", py::buffer_protocol())
      .def(py::init([](const SharedFile& file, uint64_t offset, uint64_t bytes) {
        return std::make_shared<Extent>(*file.descriptor, offset, bytes);
      }))
      .def_static("span", &Extent::span)
      .def("as_tensor",
           [](const ExtentPtr& self) { return wrap_memory(self->data(), kOnHost, self); })
      .def_buffer([](Extent& self) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(self.data().data()),
                               static_cast<py::ssize_t>(self.data().size()));
      })
      .def_property_readonly("stamp", &Extent::stamp)
      .def("reset", &Extent::reset)
      .def("missing", &Extent::missing)
      .def("mark_present", &Extent::mark_present)
      .def("fetch", &fetch_into_extent);
}

}  // namespace

void bind_weights(py::module_& module) {
  bind_shared_files(module);
  bind_shared_log(module);
  bind_extents(module);
  py::class_<TensorList>(module, "TensorList")
      .def(py::init(&to_tensor_list))
      .def_property_readonly("signature",
                             [](const TensorList& self) { return py::bytes(self.signature()); })
      .def("first_alias", &TensorList::first_alias)
      .def("is_contiguous_on_host",
           [](const TensorList& self, size_t index) { return !self.block(index).empty(); })
      .def("finish_writing", &TensorList::finish_writing);
  py::class_<CopyPlan>(module, "CopyPlan")
      .def(py::init<std::vector<CopyPlan::Step>>())
      .def("run", &CopyPlan::run);
}

}  // namespace mesh
