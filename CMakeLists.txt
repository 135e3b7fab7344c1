cmake_minimum_required(VERSION 3.18)
project(kvgrove LANGUAGES CXX)

option(KVGROVE_CHECK "Build kvgrove_check, which needs no Python, in place of the module" OFF)
option(KVGROVE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "kvgrove's kernels need GCC or Clang")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Equal bits need every rounding to be the one that the source spells out, whatever CXXFLAGS says.
add_compile_options(-fno-fast-math -ffp-contract=off -fno-math-errno -Wall -Wno-psabi)
if(KVGROVE_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)
add_library(engine STATIC
  csrc/ops.cpp csrc/packing.cpp csrc/probe.cpp csrc/program.cpp csrc/rounding.cpp csrc/sampling.cpp
  csrc/targets.cpp csrc/workers.cpp
  csrc/step/attention.cpp csrc/step/experts.cpp csrc/step/linear.cpp csrc/step/recurrent.cpp
  csrc/step/step.cpp)
target_link_libraries(engine PUBLIC Threads::Threads)

# Compiles the one kernel source for a target, with the flags that follow its name.
function(add_kernels name)
  add_library(kernels_${name} OBJECT csrc/kernels/target.cpp)
  target_compile_options(kernels_${name} PRIVATE -DKVGROVE_TARGET=${name} ${ARGN})
  target_sources(engine PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
  string(TOUPPER ${name} upper)
  target_compile_definitions(engine PUBLIC KVGROVE_HAS_${upper})
endfunction()

# The same, unless the compiler or its assembler is too old for the instruction.
function(add_kernels_with instruction name)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("int main() { asm(\"${instruction}\"); }" assembles_${name})
  if(assembles_${name})
    add_kernels(${name} ${ARGN})
  endif()
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -DKVGROVE_AVX2 -mavx2 -mfma -mf16c)
  set(avx512 -DKVGROVE_AVX512 -mavx512f -mavx512bw -mavx512vl -mfma)
  add_kernels(avx2 ${avx2})
  add_kernels(avx2_int16 ${avx2} -DKVGROVE_INT16)
  add_kernels_with("{vex} vpdpwssd %ymm0, %ymm0, %ymm0"
    avx2_vnni_int16 ${avx2} -DKVGROVE_INT16 -DKVGROVE_VNNI -mavxvnni)
  add_kernels(avx512 ${avx512})
  set(avx512_int16 ${avx512} -DKVGROVE_INT16 -DKVGROVE_VNNI -mavx512vnni)
  add_kernels(avx512_int16 ${avx512_int16})
  add_kernels(avx512_zen5_int16 ${avx512_int16} -DKVGROVE_WINOGRAD)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  set(int16 -DKVGROVE_NEON -DKVGROVE_INT16)
  set(armv8_2 -march=armv8.2-a)
  if(ZIG_TARGET)  # zig has its own spelling.
    set(armv8_2 -mcpu=generic+v8_2a)
  endif()
  add_kernels(neon -DKVGROVE_NEON)
  add_kernels(neon_int16 ${int16})
  add_kernels_with("sdot v0.4s, v0.16b, v0.16b"
    neon_dot_int16 ${int16} -DKVGROVE_DOT ${armv8_2}+dotprod)
  add_kernels_with("usmmla v0.4s, v0.16b, v0.16b"
    neon_i8mm_int16 ${int16} -DKVGROVE_DOT -DKVGROVE_I8MM ${armv8_2}+dotprod+i8mm)
endif()

if(KVGROVE_CHECK)
  if(DEFINED avx512)  # AVX-512's shapes in portable code.
    add_kernels(wide -DKVGROVE_WIDE -O1)
    add_kernels(wide_int16 -DKVGROVE_WIDE -DKVGROVE_INT16 -O1)
  endif()
  add_executable(kvgrove_check csrc/check/main.cpp csrc/check/vnni.cpp)
  target_link_libraries(kvgrove_check PRIVATE engine)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
    ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)  # nanobind 3.1 leaves it out, which libc++ does not forgive.
    add_compile_options(-include cstdio)
  endif()
  if(ZIG_TARGET)  # To strip, it would compile its C++ library a second time.
    set(no_strip NOSTRIP)
  endif()
  nanobind_add_module(_core STABLE_ABI ${no_strip}
    csrc/bindings/module.cpp csrc/bindings/program.cpp)
  if(ZIG_TARGET AND APPLE)  # Its linker makes no bundles, and reads no list of Python's symbols.
    set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)
    set_target_properties(_core PROPERTIES LINK_OPTIONS "-Wl,-undefined,dynamic_lookup")
  endif()
  if(ZIG_TARGET MATCHES x86_64)
    target_sources(_core PRIVATE csrc/fmaf.cpp)
  endif()
  target_link_libraries(_core PRIVATE engine)
  install(TARGETS _core LIBRARY DESTINATION kvgrove)
endif()
