// The CPU scan. One pass takes the largest magnitude as an integer, which shows any NaN or Inf too.
#include "native.h"

#include <math.h>
#include <string.h>

enum { BLOCK = 1 << 14 };  // elements; only a block that holds a non-finite value is read again

// Plain loops, which the compiler vectorises once for each instruction set.
#define DEFINE_LARGEST(function, type, mask, attribute)                  \
  attribute static uint64_t function(const void* address, size_t count) { \
    const type* values = (const type*)address;                           \
    type largest = 0;                                                    \
    for (size_t i = 0; i < count; ++i) {                                 \
      const type size = (type)(values[i] & mask);                        \
      largest = size > largest ? size : largest;                         \
    }                                                                    \
    return (uint64_t)largest;                                            \
  }

#define DEFINE_ALL_WIDTHS(suffix, attribute)                         \
  DEFINE_LARGEST(largest16_##suffix, int16_t, INT16_MAX, attribute) \
  DEFINE_LARGEST(largest32_##suffix, int32_t, INT32_MAX, attribute) \
  DEFINE_LARGEST(largest64_##suffix, int64_t, INT64_MAX, attribute)

#define ANY_PROCESSOR
DEFINE_ALL_WIDTHS(plain, ANY_PROCESSOR)

typedef uint64_t (*Largest)(const void*, size_t);
static Largest largest_by_kind[] = {largest16_plain, largest16_plain, largest32_plain, largest64_plain};

#if defined(__GNUC__) && defined(__x86_64__)
DEFINE_ALL_WIDTHS(avx2, __attribute__((target("avx2"))))
DEFINE_ALL_WIDTHS(avx512, __attribute__((target("avx512f,avx512bw"))))

static const char* use(const char* instructions, Largest of16, Largest of32, Largest of64) {
  largest_by_kind[F16] = largest_by_kind[BF16] = of16;
  largest_by_kind[F32] = of32;
  largest_by_kind[F64] = of64;
  return instructions;
}

const char* choose_instructions(void) {
  if (__builtin_cpu_supports("avx512bw")) return use("AVX-512", largest16_avx512, largest32_avx512, largest64_avx512);
  if (__builtin_cpu_supports("avx2")) return use("AVX2", largest16_avx2, largest32_avx2, largest64_avx2);
  return "portable";
}
#else
const char* choose_instructions(void) { return "portable"; }
#endif

static const uint64_t INFINITY_BITS[] = {0x7C00, 0x7F80, 0x7F800000, 0x7FF0000000000000ull};

static uint64_t bits_at(const void* address, size_t index, int kind) {
  if (kind == F64) return ((const uint64_t*)address)[index];
  return kind == F32 ? ((const uint32_t*)address)[index] : ((const uint16_t*)address)[index];
}

static double value_of(uint64_t bits, int kind) {
  if (kind == F64) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
  if (kind != F16) {
    const uint32_t word = (uint32_t)(kind == BF16 ? bits << 16 : bits);
    float value;
    memcpy(&value, &word, sizeof value);
    return value;
  }
  const int exponent = (int)(bits >> 10 & 31), fraction = (int)(bits & 1023);
  double size = exponent ? ldexp(fraction + 1024, exponent - 25) : ldexp(fraction, -24);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

// Adds the block's non-finite values to the reading, and returns its largest finite magnitude.
static uint64_t count_block(const void* block, size_t count, int kind, Reading* reading) {
  const uint64_t sign = (uint64_t)1 << (8 * width_of(kind) - 1), infinity = INFINITY_BITS[kind];
  uint64_t largest = 0;
  for (size_t i = 0; i < count; ++i) {
    const uint64_t bits = bits_at(block, i, kind), size = bits & ~sign;
    if (size < infinity) largest = size > largest ? size : largest;
    else if (size > infinity) ++reading->nan;
    else if (bits & sign) ++reading->neginf;
    else ++reading->posinf;
  }
  return largest;
}

Reading measure(const void* address, size_t elements, int kind) {
  Reading reading = {0, 0, 0, 0.0, 0.0};
  uint64_t largest = 0;
  for (size_t start = 0; start < elements; start += BLOCK) {
    const char* block = (const char*)address + start * width_of(kind);
    const size_t count = elements - start < BLOCK ? elements - start : BLOCK;
    uint64_t size = largest_by_kind[kind](block, count);
    if (size >= INFINITY_BITS[kind]) size = count_block(block, count, kind, &reading);
    largest = size > largest ? size : largest;
  }
  reading.peak = value_of(largest, kind);
  reading.first = value_of(bits_at(address, 0, kind), kind);
  return reading;
}
