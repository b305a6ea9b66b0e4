# Builds llama.cpp's server for this machine's processor, from the source in LLAMA_SOURCE.
cmake_minimum_required(VERSION 3.18)
project(local_model LANGUAGES C CXX)

set(CMAKE_BUILD_TYPE None CACHE STRING "" FORCE)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
foreach(option LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS LLAMA_BUILD_SERVER)
  set(${option} ON CACHE BOOL "")
endforeach()
foreach(option BUILD_SHARED_LIBS LLAMA_OPENSSL LLAMA_USE_PREBUILT_UI LLAMA_ALL_WARNINGS)
  set(${option} OFF CACHE BOOL "")
endforeach()
add_compile_definitions(NDEBUG)
add_subdirectory(${LLAMA_SOURCE} llama EXCLUDE_FROM_ALL)

# Nearly all the running time is in these, and nearly all the compiling time elsewhere.
target_compile_options(ggml-base PRIVATE -O2)
target_compile_options(ggml-cpu PRIVATE -O3)
