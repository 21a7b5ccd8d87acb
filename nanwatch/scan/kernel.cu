// nanwatch's CUDA kernels. After a change, run `python -m nanwatch.scan.build_ptx` to refresh kernel.ptx.
//
// The list of tensors travels in the launch's own parameters, so a launch needs no copy to the device.
// All tests are on integer bits: they do not depend on the floating-point mode, and nothing can trap.

typedef unsigned int u32;
typedef unsigned long long u64;

enum { THREADS = 256, LOADS = 8, CHUNK = THREADS * LOADS };  // a block reads CHUNK 16-byte words at a time
enum Kind { F16, BF16, F32, F64 };
enum { KIND_MASK = 3, GUARDED = 4, FLAG_BITS = 3 };

struct Slot {
  u64 nan, posinf, neginf;
  u64 peak;      // bits of the largest finite magnitude, as a double
  double first;  // the first element, which for a scalar is its value
};

struct Entry {
  u64 address;
  u64 meta;  // elements << FLAG_BITS | GUARDED | Kind. A guarded entry is read only if the next slot is non-finite.
  u32 end_block;
  u32 slot;
};

template <int N> struct Table {
  u64 target;
  u64 count;
  Entry entries[N];
};

struct Strided {
  Slot* slot;
  u64 address, kind, elements, rank;
  long long shape[9], strides[9];
};

// A value is handled as a word with its sign in the top bit; 16-bit types sit in the upper half.
template <int K> struct Format { typedef u32 Word; };
template <> struct Format<F64> { typedef u64 Word; };

template <int K> __device__ __forceinline__ typename Format<K>::Word infinity() {
  return (typename Format<K>::Word)(K == F64 ? 0x7ff0000000000000ull : K == F16 ? 0x7c000000u : 0x7f800000u);
}

template <int K> __device__ __forceinline__ double to_double(typename Format<K>::Word word) {
  if (K == F64) return __longlong_as_double(word);
  if (K != F16) return __uint_as_float((u32)word);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(word >> 16)));
  return value;
}

template <int K> __device__ __forceinline__ typename Format<K>::Word element(u64 address, long long index) {
  if (K == F64) return (typename Format<K>::Word)((const u64*)address)[index];
  if (K == F32) return ((const u32*)address)[index];
  return (u32)((const unsigned short*)address)[index] << 16;
}

template <int K> struct Tally {
  typedef typename Format<K>::Word Word;
  Word peak;
  u32 nan, posinf, neginf;

  __device__ __forceinline__ Tally() : peak(0), nan(0), posinf(0), neginf(0) {}

  __device__ __forceinline__ void add(Word word) {
    const Word size = word << 1 >> 1;
    if (size < infinity<K>()) peak = max(peak, size);
    else if (size > infinity<K>()) ++nan;
    else if (size == word) ++posinf;
    else ++neginf;
  }

  static __device__ __forceinline__ Word largest(u32 low, u32 high) {
    if (K == F64) return (Word)((u64)(high & 0x7fffffffu) << 32 | low);
    const u32 upper = max(low & 0x7fffffffu, high & 0x7fffffffu);
    if (K == F32) return upper;
    return max(upper, max(low << 16 & 0x7fffffffu, high << 16 & 0x7fffffffu)) & 0xffff0000u;
  }

  __device__ __forceinline__ void publish(Slot* slot, u64* peaks) {
    const bool bad = __any_sync(~0u, nan | posinf | neginf);
#pragma unroll 1
    for (int distance = 16; distance; distance /= 2) {
      peak = max(peak, __shfl_xor_sync(~0u, peak, distance));
      if (bad) {
        nan += __shfl_xor_sync(~0u, nan, distance);
        posinf += __shfl_xor_sync(~0u, posinf, distance);
        neginf += __shfl_xor_sync(~0u, neginf, distance);
      }
    }
    if (threadIdx.x % 32 == 0) {
      peaks[threadIdx.x / 32] = peak;
      if (nan) atomicAdd(&slot->nan, (u64)nan);
      if (posinf) atomicAdd(&slot->posinf, (u64)posinf);
      if (neginf) atomicAdd(&slot->neginf, (u64)neginf);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < THREADS / 32; ++warp) peak = max(peak, (Word)peaks[warp]);
      atomicMax(&slot->peak, (u64)__double_as_longlong(to_double<K>(peak)));
    }
  }
};

template <int K>
__device__ __forceinline__ void scan_dense(u64 address, u64 elements, u32 block, u32 blocks, Slot* slot, u64* peaks) {
  const u32 width = K == F64 ? 8 : K == F32 ? 4 : 2;
  const u64 head = min(elements, (0 - address) % 16 / width);
  const u64 words = (elements - head) * width / 16;
  const u64 tail = head + words * (16 / width);
  const uint4* body = (const uint4*)(address + head * width);
  Tally<K> tally;

  // Back to front: the end of a fresh output is the part most likely to be still in L2.
  for (long long chunk = (long long)((words + CHUNK - 1) / CHUNK) - 1 - block; chunk >= 0; chunk -= blocks) {
    const u64 start = chunk * CHUNK + threadIdx.x;
    uint4 loaded[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      loaded[i] = start + i * THREADS < words ? __ldg(body + start + i * THREADS) : make_uint4(0, 0, 0, 0);
    typename Format<K>::Word size = 0;
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      size = max(size, max(tally.largest(loaded[i].x, loaded[i].y), tally.largest(loaded[i].z, loaded[i].w)));
    if (size < infinity<K>()) {
      tally.peak = max(tally.peak, size);
      continue;
    }
    // Healthy data costs one maximum per element. Only a thread that met a non-finite value reads again and counts.
#pragma unroll 1
    for (u64 word = start; word < min(words, start + CHUNK); word += THREADS)
      for (u32 i = 0; i < 16 / width; ++i) tally.add(element<K>((u64)(body + word), i));
  }
  if (block == 0) {
    if (threadIdx.x < head) tally.add(element<K>(address, threadIdx.x));
    if (tail + threadIdx.x < elements) tally.add(element<K>(address, tail + threadIdx.x));
    if (threadIdx.x == 0) slot->first = to_double<K>(element<K>(address, 0));
  }
  tally.publish(slot, peaks);
}

struct Share {
  Entry entry;
  u32 block, blocks;
};

template <int N> __device__ __forceinline__ Share share_of_this_block(const Table<N>& table) {
  u32 low = 0, high = (u32)table.count - 1;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (blockIdx.x < table.entries[middle].end_block) high = middle;
    else low = middle + 1;
  }
  const u32 first = low ? table.entries[low - 1].end_block : 0;
  const Share share = {table.entries[low], blockIdx.x - first, table.entries[low].end_block - first};
  return share;
}

template <int N> __device__ __forceinline__ void scan_table(const Table<N>& table) {
  __shared__ u64 peaks[THREADS / 32];
  const Share share = share_of_this_block(table);
  Slot* slot = (Slot*)table.target + share.entry.slot;
  if ((share.entry.meta & GUARDED) && !(slot[1].nan | slot[1].posinf | slot[1].neginf)) return;
  const u64 address = share.entry.address, elements = share.entry.meta >> FLAG_BITS;
  switch (share.entry.meta & KIND_MASK) {
    case F16: scan_dense<F16>(address, elements, share.block, share.blocks, slot, peaks); break;
    case BF16: scan_dense<BF16>(address, elements, share.block, share.blocks, slot, peaks); break;
    case F32: scan_dense<F32>(address, elements, share.block, share.blocks, slot, peaks); break;
    default: scan_dense<F64>(address, elements, share.block, share.blocks, slot, peaks);
  }
}

// Two sizes, because a launch costs more the more parameter bytes it carries. 168 entries fill the 4 KiB allowed.
extern "C" __global__ void __launch_bounds__(THREADS) nanwatch_scan_few(const Table<8> table) { scan_table(table); }
extern "C" __global__ void __launch_bounds__(THREADS) nanwatch_scan_many(const Table<168> table) { scan_table(table); }

template <int K> __device__ __forceinline__ void scan_strided(const Strided& view, u64* peaks) {
  Tally<K> tally;
  for (u64 i = (u64)blockIdx.x * THREADS + threadIdx.x; i < view.elements; i += (u64)gridDim.x * THREADS) {
    long long offset = 0, rest = i;
#pragma unroll 1
    for (int axis = (int)view.rank - 1; axis >= 0; --axis) {
      offset += rest % view.shape[axis] * view.strides[axis];
      rest /= view.shape[axis];
    }
    tally.add(element<K>(view.address, offset));
    if (i == 0) view.slot->first = to_double<K>(element<K>(view.address, 0));
  }
  tally.publish(view.slot, peaks);
}

extern "C" __global__ void __launch_bounds__(THREADS) nanwatch_scan_strided(const Strided view) {
  __shared__ u64 peaks[THREADS / 32];
  switch (view.kind) {
    case F16: scan_strided<F16>(view, peaks); break;
    case BF16: scan_strided<BF16>(view, peaks); break;
    case F32: scan_strided<F32>(view, peaks); break;
    default: scan_strided<F64>(view, peaks);
  }
}

// Gathers small tensors into one buffer. Here `meta` counts bytes and `slot` is the offset in the target.
extern "C" __global__ void __launch_bounds__(THREADS) nanwatch_gather(const Table<168> table) {
  const Share share = share_of_this_block(table);
  const char* from = (const char*)share.entry.address;
  char* to = (char*)table.target + share.entry.slot;
  for (u64 i = (u64)share.block * THREADS + threadIdx.x; i < share.entry.meta; i += (u64)share.blocks * THREADS)
    to[i] = from[i];
}

struct Finish {
  Slot *slots, *mirror;  // the mirror is the host's memory
  u64 count, guard_from;
  u32* flag;
};

// Moves the slots to the host, and leaves on the device whether any from `guard_from` on is non-finite. One block.
extern "C" __global__ void __launch_bounds__(THREADS) nanwatch_finish(const Finish finish) {
  enum { WORDS = sizeof(Slot) / sizeof(u64), COUNTS = 3 };
  u64 *from = (u64*)finish.slots, *to = (u64*)finish.mirror;
  int bad = 0;
  for (u64 i = threadIdx.x; i < finish.count * WORDS; i += THREADS) {
    const u64 word = from[i];
    to[i] = word;
    from[i] = 0;
    bad |= word && i % WORDS < COUNTS && i >= finish.guard_from * WORDS;
  }
  bad = __syncthreads_or(bad);
  if (threadIdx.x == 0) *finish.flag = bad;
}

struct Copy {
  u64 from, to, bytes;
};

struct Copies {
  const u32* flag;
  u64 count;
  Copy entries[168];
};

// In a healthy step each block reads the flag and ends. The blocks are dealt out to the entries in turn.
extern "C" __global__ void __launch_bounds__(THREADS) nanwatch_copy_if(const Copies copies) {
  if (!*copies.flag) return;
  const u32 count = (u32)copies.count;
  const Copy copy = copies.entries[blockIdx.x % count];
  const u64 first = (u64)(blockIdx.x / count) * THREADS + threadIdx.x, stride = (u64)(gridDim.x / count) * THREADS;
  const u64 words = (copy.from | copy.to) % 16 ? 0 : copy.bytes / 16;
  for (u64 i = first; i < words; i += stride) ((uint4*)copy.to)[i] = ((const uint4*)copy.from)[i];
  for (u64 i = words * 16 + first; i < copy.bytes; i += stride) ((char*)copy.to)[i] = ((const char*)copy.from)[i];
}
