cmake_minimum_required(VERSION 3.18)
project(reprise VERSION 0.1.0 LANGUAGES C)

option(REPRISE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(REPRISE_WERROR "Treat warnings as errors" OFF)
option(REPRISE_FUZZ "Build the libFuzzer targets; needs clang" OFF)
option(REPRISE_TESTS "Build the unit tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_EXTENSIONS ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_compile_definitions(_GNU_SOURCE REPRISE_VERSION="${PROJECT_VERSION}")
add_compile_options(-Wall -Wextra -Wshadow -Wformat=2 -Wvla -Wstrict-prototypes
                    -Wmissing-prototypes -Wno-unused-parameter -Wno-format-nonliteral
                    -Wno-missing-field-initializers -fstack-protector-strong -UNDEBUG)
add_link_options(-pie -Wl,-z,relro,-z,now,--as-needed)
if(REPRISE_WERROR)
  add_compile_options(-Werror)
endif()
if(REPRISE_SANITIZE)
  add_compile_options(-O1 -fsanitize=address,undefined -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
elseif(NOT CMAKE_BUILD_TYPE STREQUAL "Debug")
  add_compile_options(-U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2)
endif()
if(REPRISE_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
include_directories(${PROJECT_SOURCE_DIR})

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(SYSTEM REQUIRED IMPORTED_TARGET libevent libcurl sqlite3 libcrypto libseccomp
                  libpcre2-8 libevent_openssl libssl)
find_library(WSLAY wslay REQUIRED) # Debian's package has no file for pkg-config.

# One library a folder. Each names only the layers below it.
function(add_layer name folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.c)
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

include(cmake/embed.cmake)
add_embedded(embedded storage/migrations/*.sql server/worker/*.py server/agent/prompts/*.txt
             server/tools/builtin/*.py
             server/sandbox/recipes/*.json server/sandbox/kubernetes/*.py
             cli/*.py web/assets/* api/openapi.json
             docker/worker.Dockerfile docker/runtime.Dockerfile)

add_layer(base base embedded PkgConfig::SYSTEM Threads::Threads m)
add_layer(storage storage base)
add_layer(sandbox server/sandbox base ${WSLAY})
add_layer(tools server/tools base)
add_layer(model server/model base)
add_layer(agent server/agent base)
add_layer(engine server/engine agent model tools sandbox storage)
add_layer(http server/http engine)
add_layer(web web http engine)
add_layer(api api http engine)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(reprise ${cli_sources})
target_link_libraries(reprise PRIVATE api web)

include(cmake/package.cmake)

if(EXISTS ${PROJECT_SOURCE_DIR}/tests/bench) # Images are built without the tests.
  add_executable(bare_evhttp EXCLUDE_FROM_ALL tests/bench/bare_evhttp.c)
  target_link_libraries(bare_evhttp PRIVATE PkgConfig::SYSTEM)
  add_executable(pause EXCLUDE_FROM_ALL tests/kubernetes/node/pause.c) # For clang-tidy.
endif()

if(REPRISE_TESTS)
  enable_testing()
  add_subdirectory(tests/unit)
endif()
if(REPRISE_TESTS OR REPRISE_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
