// The inner loop of int8_avx2_product.h: one block of a panel, held in registers while the rows stream past.
//
// It is software-pipelined: each sum comes a step after its product, and a row ends inside the next. Zen
// deals sums that wait for their operands to the pipes that the products need. The schedule takes all 16
// registers, which compilers do not manage, so it is assembly. Each value has a register for each half of the
// panel.
#pragma once

// clang-format off
#define OCTAVO_MULTIPLY(to, quad, row)                          \
  "vpbroadcastd 16*" #row "+4*" #quad "(%[codes]), %[" #to "1]\n" \
  "vpmaddubsw %[w" #quad "0], %[" #to "1], %[" #to "0]\n"       \
  "vpmaddubsw %[w" #quad "1], %[" #to "1], %[" #to "1]\n"
#define OCTAVO_ADD(to, a, b)                       \
  "vpaddw %[" #a "0], %[" #b "0], %[" #to "0]\n"   \
  "vpaddw %[" #a "1], %[" #b "1], %[" #to "1]\n"
#define OCTAVO_WIDEN                       \
  "vpmaddwd (%[ones]), %[last0], %[last0]\n" \
  "vpmaddwd (%[ones]), %[last1], %[last1]\n"
#define OCTAVO_STORE(row)                                   \
  "vpaddd 64*" #row "(%[sums]), %[last0], %[last0]\n"       \
  "vpaddd 64*" #row "+32(%[sums]), %[last1], %[last1]\n"    \
  "vmovdqu %[last0], 64*" #row "(%[sums])\n"                \
  "vmovdqu %[last1], 64*" #row "+32(%[sums])\n"
// Leaves a row as `lanes` and its `last` products. The three other arguments end the row before it.
#define OCTAVO_ROW(row, join, widen, store)                                \
  OCTAVO_MULTIPLY(early, 0, row) join                                      \
  OCTAVO_MULTIPLY(lanes, 1, row) OCTAVO_ADD(early, early, start) widen     \
                                 OCTAVO_ADD(early, early, lanes)           \
  OCTAVO_MULTIPLY(lanes, 2, row) store                                     \
  OCTAVO_MULTIPLY(last, 3, row)  OCTAVO_ADD(lanes, lanes, early)
#define OCTAVO_NEXT_ROW(before, row) \
  OCTAVO_ROW(row, OCTAVO_ADD(last, last, lanes), OCTAVO_WIDEN, OCTAVO_STORE(before))
// clang-format on

struct BlockWeights {
  __m256i quads[4][2], starts[2];

  OCTAVO_INLINE explicit BlockWeights(const std::byte* packed) {
    OCTAVO_UNROLL for (int half = 0; half < 2; ++half) {
      starts[half] = _mm256_setzero_si256();
      OCTAVO_UNROLL for (int quad = 0; quad < 4; ++quad) {
        quads[quad][half] = load_register(packed + (2 * quad + half) * 32);
        starts[half] =
            _mm256_sub_epi16(starts[half], _mm256_maddubs_epi16(_mm256_set1_epi8(-128), quads[quad][half]));
      }
    }
  }

  // For one row or more.
  OCTAVO_INLINE void add_to(int32_t* sums, const uint8_t* codes, int64_t rows) const {
    alignas(32) static constexpr int16_t kOnes[16] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    __m256i early0, early1, lanes0, lanes1, last0, last1;
    // clang-format off
    asm volatile(
        OCTAVO_ROW(0, "", "", "")
        "sub $5, %[rows]\n jl 2f\n"
        "1:\n"  // four rows at a time
        OCTAVO_NEXT_ROW(0, 1) OCTAVO_NEXT_ROW(1, 2) OCTAVO_NEXT_ROW(2, 3) OCTAVO_NEXT_ROW(3, 4)
        "add $64, %[codes]\n add $256, %[sums]\n sub $4, %[rows]\n jge 1b\n"
        "2:\n add $4, %[rows]\n jz 4f\n"
        "3:\n"  // and then one
        OCTAVO_NEXT_ROW(0, 1)
        "add $16, %[codes]\n add $64, %[sums]\n dec %[rows]\n jnz 3b\n"
        "4:\n"
        OCTAVO_ADD(last, last, lanes) OCTAVO_WIDEN OCTAVO_STORE(0)
        : [sums] "+&r"(sums), [codes] "+&r"(codes), [rows] "+&r"(rows),
          [early0] "=&x"(early0), [early1] "=&x"(early1), [lanes0] "=&x"(lanes0), [lanes1] "=&x"(lanes1),
          [last0] "=&x"(last0), [last1] "=&x"(last1)
        : [w00] "x"(quads[0][0]), [w01] "x"(quads[0][1]), [w10] "x"(quads[1][0]), [w11] "x"(quads[1][1]),
          [w20] "x"(quads[2][0]), [w21] "x"(quads[2][1]), [w30] "x"(quads[3][0]), [w31] "x"(quads[3][1]),
          [start0] "x"(starts[0]), [start1] "x"(starts[1]), [ones] "r"(kOnes)
        : "cc", "memory");
    // clang-format on
  }
};

#undef OCTAVO_MULTIPLY
#undef OCTAVO_ADD
#undef OCTAVO_WIDEN
#undef OCTAVO_STORE
#undef OCTAVO_ROW
#undef OCTAVO_NEXT_ROW
