cmake_minimum_required(VERSION 3.21)
project(octavo LANGUAGES CXX)

option(OCTAVO_WERROR "Treat compiler warnings as errors" OFF)
option(OCTAVO_EMULATE_AVX512 "Build the AVX-512 kernels on SIMDe, to test them on any AVX2 CPU" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp native/engine/*.cpp native/steps/*.cpp)
list(APPEND sources native/isa/select.cpp native/isa/portable.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})

target_include_directories(_core PRIVATE native)
target_link_libraries(_core PRIVATE Threads::Threads)
# Contracting a * b + c into an FMA would make the bits depend on the instruction set.
target_compile_options(_core PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow)
if(OCTAVO_WERROR)
  target_compile_options(_core PRIVATE -Werror)
endif()

# Only these files get instruction-set flags, so that one build runs on every x86-64 CPU.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma)
  if(OCTAVO_EMULATE_AVX512)
    set(avx512_flags ${avx2_flags} -O1 -Wno-psabi)
    target_compile_definitions(_core PRIVATE OCTAVO_EMULATE_AVX512)
  endif()
  target_sources(_core PRIVATE native/isa/avx2.cpp native/isa/avx512vnni.cpp)
  target_compile_definitions(_core PRIVATE OCTAVO_X86)
  set_source_files_properties(native/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
  set_source_files_properties(native/isa/avx512vnni.cpp PROPERTIES COMPILE_OPTIONS "${avx512_flags}")
endif()

install(TARGETS _core LIBRARY DESTINATION octavo)
