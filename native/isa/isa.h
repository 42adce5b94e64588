// Each instruction set is one translation unit, whose only visible symbol is its table of kernels.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/api.h"

#define OCTAVO_INLINE inline __attribute__((always_inline))
#define OCTAVO_INLINE_LAMBDA __attribute__((always_inline))
#define OCTAVO_NOINLINE __attribute__((noinline))
// Arrays of vectors stay in registers only if their loops are unrolled early.
#define OCTAVO_UNROLL _Pragma("GCC unroll 16")

#ifdef __clang__
#define OCTAVO_SHUFFLE(Type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define OCTAVO_SHUFFLE(Type, a, b, ...) __builtin_shuffle(a, b, Type{__VA_ARGS__})
#endif

namespace octavo {

extern const Kernels kPortableKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512VnniKernels, kNeonDotKernels,
    kNeonI8mmKernels;

}  // namespace octavo
