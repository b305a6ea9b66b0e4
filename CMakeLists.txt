cmake_minimum_required(VERSION 3.18)
project(reprise VERSION 0.1.0 LANGUAGES C)

option(REPRISE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(REPRISE_WERROR "Treat warnings as errors" OFF)
option(REPRISE_FUZZ "Build the libFuzzer targets; needs clang" OFF)
option(REPRISE_TESTS "Build the unit tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
# Warnings depend on the level of optimization. With one level, the tests' build speaks for Release.
string(REPLACE -O3 -O2 CMAKE_C_FLAGS_RELEASE "${CMAKE_C_FLAGS_RELEASE}")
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
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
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
pkg_check_modules(ARCHIVE REQUIRED libarchive) # Only its headers: see server/sandbox/docker/tar.c.
pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(EVENT REQUIRED IMPORTED_TARGET libevent)
pkg_check_modules(PCRE REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(PQ REQUIRED IMPORTED_TARGET libpq>=14 libssl)
pkg_check_modules(SECCOMP REQUIRED IMPORTED_TARGET libseccomp)
pkg_check_modules(SQLITE REQUIRED IMPORTED_TARGET sqlite3)
pkg_check_modules(TLS REQUIRED IMPORTED_TARGET libevent_openssl libssl)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)
find_library(UNISTRING unistring REQUIRED)
find_library(WSLAY wslay REQUIRED) # Debian has no file for pkg-config for these two.

include(cmake/embed.cmake)
add_embedded(embedded storage/migrations/*.sql storage/migrations/postgres/*.sql
             server/worker/*.py server/worker/*/*.py
             server/agent/prompts/*.txt server/policy/*.json server/tools/builtin/*.py
             server/sandbox/recipes/*.json server/sandbox/kubernetes/*.py
             cli/commands/*.py web/assets/* api/openapi.json api/mcp/tools.json
             docker/worker.Dockerfile docker/runtime.Dockerfile)

# A library of the folder's C files, named as the folder is. A folder inside it that has been made a
# library already is left out.
function(add_layer folder)
  get_filename_component(name ${folder} NAME)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${folder}/*.c)
  foreach(inner IN LISTS layers)
    if(inner MATCHES "^${folder}/")
      list(FILTER sources EXCLUDE REGEX "^${inner}/")
    endif()
  endforeach()
  list(FILTER sources EXCLUDE REGEX "^cli/main\\.c$")
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ARGN})
  set(layers ${layers} ${folder} PARENT_SCOPE)
endfunction()

# From the top down, as in docs/contributing/architecture.md. Each names only libraries below it.
add_layer(server/http archive notify jobs PkgConfig::TLS)
add_layer(server/archive notify runner)
add_layer(server/notify runner)
add_layer(server/jobs runner)
add_layer(server/runner views machine cluster)
add_layer(server/cluster storage)
add_layer(server/views request)
add_layer(server/request model tools egress sandbox storage agent)
add_layer(server/model io policy)
add_layer(server/tools egress PkgConfig::YAML)
add_layer(server/egress io policy)
add_layer(server/sandbox io policy PkgConfig::SECCOMP PkgConfig::TLS ${WSLAY} ${CMAKE_DL_LIBS})
add_layer(storage io machine PkgConfig::PQ PkgConfig::SQLITE)
add_layer(base/io base PkgConfig::EVENT PkgConfig::CURL)
# These do no I/O.
add_layer(server/machine journal agent)
add_layer(server/journal policy)
add_layer(server/agent policy)
add_layer(server/policy schema)
add_layer(server/schema base PkgConfig::PCRE)
add_layer(base embedded PkgConfig::CJSON PkgConfig::CRYPTO ${UNISTRING} Threads::Threads m)
# Or none of the small functions on JSON and buffers would be inlined.
target_compile_options(base PRIVATE -fno-semantic-interposition)
# The fronts, and what wires them to the rest.
add_layer(api http)
add_layer(web http)
add_layer(server api web)
add_layer(cli server)

add_executable(reprise cli/main.c)
target_link_libraries(reprise PRIVATE cli)

include(cmake/package.cmake)

if(EXISTS ${PROJECT_SOURCE_DIR}/tests/bench) # Images are built without the tests.
  add_executable(bare_evhttp EXCLUDE_FROM_ALL tests/bench/bare_evhttp.c)
  target_link_libraries(bare_evhttp PRIVATE PkgConfig::EVENT)
  add_executable(pause EXCLUDE_FROM_ALL tests/kubernetes/node/pause.c) # For clang-tidy.
endif()

if(REPRISE_TESTS)
  enable_testing()
  add_subdirectory(tests/unit)
  add_executable(store_shell tests/support/store_shell.c)
  target_link_libraries(store_shell PRIVATE storage)
  add_dependencies(reprise store_shell)
  foreach(preloaded fault_injection clock_shift)
    add_library(${preloaded} MODULE tests/support/${preloaded}.c)
    target_compile_options(${preloaded} PRIVATE -fno-sanitize=all -U_FORTIFY_SOURCE)
    target_link_options(${preloaded} PRIVATE -fno-sanitize=all)
    target_link_libraries(${preloaded} PRIVATE ${CMAKE_DL_LIBS})
    add_dependencies(reprise ${preloaded})
  endforeach()
endif()
if(REPRISE_TESTS OR REPRISE_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
