file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(core_tests ${test_sources})
target_link_libraries(core_tests PRIVATE engine)
# Compiling the tests takes far longer than running them.
target_compile_options(core_tests PRIVATE -O0 -g1)
target_precompile_headers(core_tests PRIVATE <algorithm> <numeric> <random> <collective/communicator.h>)
