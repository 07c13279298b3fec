# These have the names of the real libraries, so mesh finds them once a test has loaded them.
set(CMAKE_CXX_VISIBILITY_PRESET default)
add_compile_options(-O0)

add_library(cuda SHARED driver.cpp memory.cpp kernel.cpp)
set_target_properties(cuda PROPERTIES SOVERSION 1)
set_source_files_properties(kernel.cpp PROPERTIES COMPILE_OPTIONS "-Wno-unknown-pragmas;-ffp-contract=off")
target_link_libraries(cuda PUBLIC Threads::Threads)

add_library(nccl SHARED nccl.cpp)
set_target_properties(nccl PROPERTIES SOVERSION 2)
target_link_libraries(nccl PRIVATE cuda)
add_custom_target(simulation DEPENDS cuda nccl)

if(MESH_TORCH_DIR)
  add_library(torch_device MODULE torch_device.cpp)
  target_include_directories(torch_device SYSTEM PRIVATE ${MESH_TORCH_DIR}/include)
  target_link_directories(torch_device PRIVATE ${MESH_TORCH_DIR}/lib)
  target_link_libraries(torch_device PRIVATE cuda c10 torch_cpu)
  add_dependencies(simulation torch_device)
endif()
