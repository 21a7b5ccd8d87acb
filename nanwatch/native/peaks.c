// Scans memory on the CPU. One pass finds the largest magnitude as an integer, which shows any NaN or Inf too.
#include "native.h"

#include <math.h>
#include <string.h>

// Memory is scanned in blocks, and only a block that holds a non-finite value is read a second time.
enum {
  BLOCK_ELEMENTS = 1 << 14
};

// The format of a float16.
enum {
  F16_FRACTION_BITS = 10,
  F16_FRACTION_MASK = 1023,
  F16_EXPONENT_MASK = 31,
  F16_EXPONENT_BIAS = 15,
  F16_SIGN = 0x8000,
};

static const uint64_t INFINITY_BITS[] = {0x7C00, 0x7F80, 0x7F800000, 0x7FF0000000000000ull};  // by kind

// Defines a function that returns the bits of the largest magnitude. It is a plain loop, which the compiler vectorises
// for the instruction set that `attribute` names.
#define DEFINE_LARGEST(function, type, mask, attribute)                   \
  attribute static uint64_t function(const void* address, size_t count) { \
    const type* values = (const type*)address;                            \
    type largest = 0;                                                     \
    for (size_t i = 0; i < count; ++i) {                                  \
      const type magnitude = (type)(values[i] & mask);                    \
      largest = magnitude > largest ? magnitude : largest;                \
    }                                                                     \
    return (uint64_t)largest;                                             \
  }

#define DEFINE_ALL_WIDTHS(suffix, attribute)                        \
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

static void use_loops(Largest of16, Largest of32, Largest of64) {
  largest_by_kind[F16] = of16;
  largest_by_kind[BF16] = of16;
  largest_by_kind[F32] = of32;
  largest_by_kind[F64] = of64;
}

const char* choose_instructions(void) {
  if (__builtin_cpu_supports("avx512bw")) {
    use_loops(largest16_avx512, largest32_avx512, largest64_avx512);
    return "AVX-512";
  }
  if (__builtin_cpu_supports("avx2")) {
    use_loops(largest16_avx2, largest32_avx2, largest64_avx2);
    return "AVX2";
  }
  return "portable";
}
#else
const char* choose_instructions(void) {
  return "portable";
}
#endif

// Returns the bits of one element.
static uint64_t bits_at(const void* address, size_t index, int kind) {
  if (kind == F64) {
    return ((const uint64_t*)address)[index];
  }
  if (kind == F32) {
    return ((const uint32_t*)address)[index];
  }
  return ((const uint16_t*)address)[index];
}

static double float64_value(uint64_t bits) {
  double value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static double float32_value(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static double float16_value(uint64_t bits) {
  const int exponent = (int)((bits >> F16_FRACTION_BITS) & F16_EXPONENT_MASK);
  const int fraction = (int)(bits & F16_FRACTION_MASK);
  double magnitude;
  if (exponent == F16_EXPONENT_MASK) {
    magnitude = fraction ? NAN : INFINITY;
  } else if (exponent == 0) {  // a subnormal number
    magnitude = ldexp(fraction, 1 - F16_EXPONENT_BIAS - F16_FRACTION_BITS);
  } else {
    const int significand = (1 << F16_FRACTION_BITS) + fraction;
    magnitude = ldexp(significand, exponent - F16_EXPONENT_BIAS - F16_FRACTION_BITS);
  }
  return bits & F16_SIGN ? -magnitude : magnitude;
}

// Returns the number that the bits of an element stand for.
static double value_of(uint64_t bits, int kind) {
  if (kind == F64) {
    return float64_value(bits);
  }
  if (kind == F32) {
    return float32_value((uint32_t)bits);
  }
  if (kind == BF16) {
    return float32_value((uint32_t)(bits << 16));  // a bfloat16 is the upper half of a float32
  }
  return float16_value(bits);
}

// Counts the block's non-finite values in the reading, and returns the bits of its largest finite magnitude.
static uint64_t count_block(const void* block, size_t count, int kind, Reading* reading) {
  const uint64_t sign = (uint64_t)1 << (8 * width_of(kind) - 1);
  const uint64_t infinity = INFINITY_BITS[kind];
  uint64_t largest = 0;
  for (size_t i = 0; i < count; ++i) {
    const uint64_t bits = bits_at(block, i, kind);
    const uint64_t magnitude = bits & ~sign;
    if (magnitude < infinity) {
      largest = Py_MAX(largest, magnitude);
    } else if (magnitude > infinity) {
      ++reading->nan;
    } else if (bits & sign) {
      ++reading->neginf;
    } else {
      ++reading->posinf;
    }
  }
  return largest;
}

Reading measure(const void* address, size_t elements, int kind) {
  Reading reading = {0, 0, 0, 0.0, 0.0};
  uint64_t largest = 0;
  for (size_t start = 0; start < elements; start += BLOCK_ELEMENTS) {
    const char* block = (const char*)address + start * width_of(kind);
    const size_t count = Py_MIN(elements - start, (size_t)BLOCK_ELEMENTS);
    uint64_t magnitude = largest_by_kind[kind](block, count);
    if (magnitude >= INFINITY_BITS[kind]) {
      magnitude = count_block(block, count, kind, &reading);
    }
    largest = Py_MAX(largest, magnitude);
  }
  reading.peak = value_of(largest, kind);
  reading.first = value_of(bits_at(address, 0, kind), kind);
  return reading;
}
