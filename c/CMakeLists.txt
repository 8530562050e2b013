cmake_minimum_required(VERSION 3.21)
project(modelfmt VERSION 1.1.0 LANGUAGES C)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

option(MODELFMT_WITH_DECOMPRESSION "Decode compressed payload, with zstd" ON)
option(MODELFMT_WITH_SIGNATURES "Check signatures, with libsodium" ON)
option(MODELFMT_WITH_CHECKSUMS "Offer the quick check, with xxHash's header" ON)
option(MODELFMT_WITH_PATHS "Open containers from paths, with POSIX" ${UNIX})
option(MODELFMT_BUILD_EXAMPLE "Build load_model, if paths are on" ${PROJECT_IS_TOP_LEVEL})
option(MODELFMT_BUILD_DRIVER "Build the program that tests/c runs" OFF)
option(MODELFMT_BUILD_FUZZER "Build the target for clang's libFuzzer" OFF)

add_library(modelfmt STATIC
  src/blake3.c src/container.c src/flatbuffer.c src/messages.c src/model.c src/payload.c)
add_library(modelfmt::modelfmt ALIAS modelfmt)
target_compile_features(modelfmt PRIVATE c_std_99)
target_include_directories(modelfmt PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
foreach(feature DECOMPRESSION SIGNATURES CHECKSUMS)
  target_compile_definitions(modelfmt PRIVATE
    MODELFMT_WITH_${feature}=$<BOOL:${MODELFMT_WITH_${feature}}>)
endforeach()

# To use a build of your own, set the variables that these commands would find.
if(MODELFMT_WITH_DECOMPRESSION)
  find_path(ZSTD_INCLUDE_DIR zstd.h REQUIRED)
  # zstd keeps its calls for a context without a heap stable only for static linking.
  find_library(ZSTD_LIBRARY NAMES libzstd.a zstd REQUIRED)
  target_sources(modelfmt PRIVATE src/compression.c)
  target_include_directories(modelfmt SYSTEM PRIVATE ${ZSTD_INCLUDE_DIR})
  target_link_libraries(modelfmt PRIVATE ${ZSTD_LIBRARY})
endif()
if(MODELFMT_WITH_SIGNATURES)
  find_path(SODIUM_INCLUDE_DIR sodium.h REQUIRED)
  find_library(SODIUM_LIBRARY sodium REQUIRED)
  target_include_directories(modelfmt SYSTEM PRIVATE ${SODIUM_INCLUDE_DIR})
  target_link_libraries(modelfmt PRIVATE ${SODIUM_LIBRARY})
endif()
if(MODELFMT_WITH_CHECKSUMS)
  find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
  target_include_directories(modelfmt SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
endif()
if(MODELFMT_WITH_PATHS)
  target_sources(modelfmt PRIVATE src/path.c)
endif()

if(MODELFMT_BUILD_EXAMPLE AND MODELFMT_WITH_PATHS)
  add_executable(load_model example/load_model.c)
  target_link_libraries(load_model PRIVATE modelfmt::modelfmt)
endif()

if(MODELFMT_BUILD_DRIVER)
  add_executable(driver tests/driver.c tests/describe.c)
  target_include_directories(driver PRIVATE src)
  target_link_libraries(driver PRIVATE modelfmt::modelfmt)
endif()

if(MODELFMT_BUILD_FUZZER)
  add_executable(fuzzer tests/fuzzer.c tests/describe.c)
  target_include_directories(fuzzer PRIVATE src)
  target_link_libraries(fuzzer PRIVATE modelfmt::modelfmt)
  target_compile_options(modelfmt PUBLIC
    -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
  # Tracing the hash would only slow the search down.
  set_source_files_properties(src/blake3.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)
  target_link_options(modelfmt PUBLIC -fsanitize=address,undefined)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/modelfmt)
write_basic_package_version_file(modelfmt-config-version.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS modelfmt EXPORT modelfmt)
install(FILES include/modelfmt.h TYPE INCLUDE)
install(EXPORT modelfmt NAMESPACE modelfmt:: FILE modelfmt-config.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/modelfmt-config-version.cmake DESTINATION ${package_dir})
