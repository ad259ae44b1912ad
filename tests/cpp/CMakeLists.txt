find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git
                       GIT_TAG v1.15.2 GIT_SHALLOW ON SYSTEM)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(warpmax_tests
  attention_chunks_test.cpp attention_fragment_test.cpp attention_plan_test.cpp core_test.cpp
  dropout_test.cpp softmax_plan_test.cpp)
target_link_libraries(warpmax_tests PRIVATE warpmax_headers GTest::gtest_main)
if(WARPMAX_WITH_CUDA)
  target_sources(warpmax_tests PRIVATE c_api_cache_test.cpp c_api_errors_test.cpp c_api_test.cpp
                                       c_api_tangents_test.cpp c_api_vocabulary_test.cpp
                                       released_c_api_test.cpp softmax_kernel_test.cpp)
  target_link_libraries(warpmax_tests PRIVATE warpmax warpmax_cuda)
endif()
add_test(NAME warpmax_tests COMMAND warpmax_tests)
