# The one description of the build. mesh/_build.py drives it for the installed torch.
cmake_minimum_required(VERSION 3.22)
project(mesh CXX)

option(MESH_WERROR "Treat warnings as errors" OFF)
set(MESH_TORCH_DIR "" CACHE PATH "The torch package to build the extension for")
set(MESH_PYTHON_INCLUDE "" CACHE PATH "The folder that has Python.h")
set(MESH_LIBSTDCXX "" CACHE FILEPATH "The libstdc++ that will be loaded beside the extension")
set(MESH_JOBS 1 CACHE STRING "How many compilers will run at once")
set(MESH_NVCC "" CACHE FILEPATH "The nvcc for the target gpu_kernel")
option(MESH_SIMULATION "Build the simulated GPU of the tests" OFF)
option(MESH_SCALING "Build the program that counts messages on many hosts" OFF)
option(MESH_TESTS "Build the C++ tests, also without sanitizers" OFF)
set(MESH_SANITIZE "" CACHE STRING "Build the C++ tests with these sanitizers")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
find_package(Threads REQUIRED)

# Looking for warnings takes time, and only those who change the code need them.
if(MESH_WERROR)
  add_compile_options(-Wall -Wextra -Werror)
else()
  add_compile_options(-w)
endif()
if(MESH_SANITIZE)
  add_compile_options(-O1 -g -fsanitize=${MESH_SANITIZE} -fno-sanitize-recover=all)
  # UBSan's check of virtual tables opens a pipe, and so fails in a test that has no descriptors left.
  add_compile_options(-fno-sanitize=vptr)
  # Our fences only order wake-ups, so it does not matter that TSan cannot see them.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${MESH_SANITIZE})
else()
  add_compile_options(-O2 -fno-plt)
  # GCC otherwise spends seconds on collecting its own garbage.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=524288>)
endif()
include_directories(csrc)

# Users wait for this build, and much of its time goes into parsing the same headers and compiling
# the same templates. So the sources are compiled as a few large units, the longest first.
function(compile_as_unit unit pattern)
  list(FILTER ARGN INCLUDE REGEX "${pattern}")
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${unit})
endfunction()
set(torch_layers "/csrc/(torch|python)/[a-z_]+[.]cpp$")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)

if(MESH_TORCH_DIR)
  set(torch_sources ${sources})
  list(FILTER torch_sources INCLUDE REGEX ${torch_layers})
  add_library(_C MODULE ${torch_sources})
  set_target_properties(_C PROPERTIES
    PREFIX "" SKIP_BUILD_RPATH ON UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  compile_as_unit(bindings "." ${torch_sources})
  # Each further unit parses torch's headers again, which pays only if a core is free for it.
  if(MESH_JOBS GREATER_EQUAL 2)
    # These need at::Tensor, and may not include pybind11.
    compile_as_unit(tensors "/(gpu_reduce|gpu_streams|gpu_work|reducer|sparse)[.]cpp$" ${torch_sources})
  endif()
  if(MESH_JOBS GREATER_EQUAL 4)
    # Only these may include ATen.h, c10d or python_variable.h.
    compile_as_unit(c10d "/(backend|bind_backend|bind_tensors|profiling)[.]cpp$" ${torch_sources})
  endif()
  target_include_directories(_C SYSTEM PRIVATE
    ${MESH_TORCH_DIR}/include ${MESH_TORCH_DIR}/include/torch/csrc/api/include ${MESH_PYTHON_INCLUDE})
  # Linked by name, since find_package(Torch) would want a CUDA toolkit for a CUDA build of torch.
  # They are loaded already when the extension is imported.
  target_link_directories(_C PRIVATE ${MESH_TORCH_DIR}/lib)
  target_link_libraries(_C PRIVATE c10 shm torch_cpu torch_python Threads::Threads ${CMAKE_DL_LIBS})

  # A compiler from a module or from conda often has a newer libstdc++ than Python loads. The older
  # one is then linked first, and only what it lacks comes from the compiler's static library.
  separate_arguments(compiler_arguments UNIX_COMMAND "${CMAKE_CXX_COMPILER_ARG1}")
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} ${compiler_arguments} -print-file-name=libstdc++.so
    OUTPUT_VARIABLE compilers OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  get_filename_component(compilers "${compilers}" REALPATH)
  string(REGEX MATCH "6[.]0[.][0-9]+$" compilers_version "${compilers}")
  string(REGEX MATCH "6[.]0[.][0-9]+$" loaded_version "${MESH_LIBSTDCXX}")
  if(loaded_version AND loaded_version VERSION_LESS compilers_version)
    target_link_libraries(_C PRIVATE ${MESH_LIBSTDCXX} -l:libstdc++.a)
    target_link_options(_C PRIVATE LINKER:--exclude-libs,libstdc++.a)
  endif()
endif()

# The engine is everything that needs neither torch nor Python.
list(FILTER sources EXCLUDE REGEX "${torch_layers}|/reduce_kernels[.]cpp$")
add_library(engine_core OBJECT ${sources})
set_target_properties(engine_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
compile_as_unit(messages "." ${sources})
if(MESH_JOBS GREATER_EQUAL 4 OR MESH_SANITIZE)
  compile_as_unit(collectives "/csrc/(collective|device)/" ${sources})
endif()
set(engine_objects $<TARGET_OBJECTS:engine_core>)

# The same kernels are compiled for each instruction set, and reduce.cpp picks one at run time.
macro(add_kernels name)
  add_library(kernels_${name} OBJECT csrc/kernels/reduce_kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE MESH_FIND_KERNEL=find_kernel_${name})
  # Without fused multiply-add, every instruction set gives the same bits.
  target_compile_options(kernels_${name} PRIVATE -ffp-contract=off ${ARGN})
  list(APPEND engine_objects $<TARGET_OBJECTS:kernels_${name}>)
endmacro()
add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mf16c)
endif()

add_library(engine STATIC ${engine_objects})
target_link_libraries(engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
if(MESH_TORCH_DIR)
  # Ninja starts the longest chain of steps first, so with the archive it would start the engine.
  target_sources(_C PRIVATE ${engine_objects})
endif()

# A file that the driver loads, so the extension does not depend on nvcc or on CUDA's runtime.
# GPUs without code of their own here compile the PTX.
if(MESH_NVCC)
  add_custom_target(gpu_kernel
    ${MESH_NVCC} --fatbin -std=c++20 --fmad=false --threads 0 $<$<BOOL:${MESH_WERROR}>:-Werror=all-warnings>
    -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
    -gencode=arch=compute_75,code=compute_75
    -I${CMAKE_SOURCE_DIR}/csrc ${CMAKE_SOURCE_DIR}/csrc/device/cuda/reduce_kernel.cu -o gpu_kernel.fatbin
    COMMAND_EXPAND_LISTS)
endif()

if(MESH_SIMULATION)
  add_subdirectory(tests/simulation)
endif()
if(MESH_SCALING)
  add_executable(count_scaling
    tests/scaling/main.cpp tests/cpp/scaling.cpp tests/cpp/harness.cpp tests/cpp/ranks.cpp)
  target_link_libraries(count_scaling PRIVATE engine)
endif()
if(MESH_SANITIZE MATCHES "fuzzer")
  add_library(fuzz_support OBJECT tests/cpp/harness.cpp tests/cpp/ranks.cpp tests/cpp/scripted.cpp)
  foreach(fuzzer frames_fuzzer handshake_fuzzer)
    add_executable(${fuzzer} tests/fuzz/${fuzzer}.cpp)
    target_link_libraries(${fuzzer} PRIVATE fuzz_support engine -fsanitize=fuzzer)
  endforeach()
elseif(MESH_SANITIZE OR MESH_TESTS)
  add_subdirectory(tests/cpp)
endif()
