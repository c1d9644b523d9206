// Stands in for csrc/common/ptx.cuh, so that the kernels' own source runs on a CPU: one fiber a thread, one
// cluster at a time.
//
// It shows wrong indexing and missing waits, since it is as unkind as the hardware may be: shared memory
// starts and ends as NaN, an asynchronous copy lands only when it is waited for, and a warp runs as far ahead
// of the others as it can.
// It says nothing of speed, of PDL or of the memory model.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#define SD_INLINE inline
#define SD_UNROLL
#define SD_NO_UNROLL
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

namespace emulator {

struct Dim { unsigned x, y, z; };
struct Copy { void* to; const void* from; int bytes = 16, read = 16; };
struct Meeting { int members = 0, arrived = 0; long phase = 0; };
struct Warp { Meeting barrier; alignas(8) char posted[2][32][32]; };
using BoxCopies = std::vector<std::function<int()>>;
struct Mailbox { Meeting meeting; long bytes = 0; int deferred = 0; BoxCopies copies; };
struct Block {
  Meeting barrier;
  Dim index;
  std::vector<char> memory;
  std::vector<Warp> warps;
  Meeting some;
  std::map<void*, Mailbox> mailboxes;
  int count;
};

struct Thread {
  ucontext_t context;
  Dim index;
  Block* block;
  Warp* warp;
  std::deque<std::vector<Copy>> groups{1};
  const Meeting* waits_at = nullptr;
  const BoxCopies* or_for = nullptr;
  long waits_in = 0, cluster_phase = 0;
  bool done = false;
};

static ucontext_t scheduler;
static Thread* self;
static Dim grid;
static Meeting cluster;
static std::vector<Block> blocks;
static bool misaligned;

inline void settle(Meeting& b) {
  if (b.arrived >= b.members) b.arrived = 0, ++b.phase;
}

inline long arrive(Meeting& b) {
  const long phase = b.phase;
  ++b.arrived, settle(b);
  return phase;
}

inline void wait(Meeting& b, long phase, const BoxCopies* or_for = nullptr) {
  self->waits_at = &b, self->waits_in = phase, self->or_for = or_for;
  if (b.phase == phase) swapcontext(&self->context, &scheduler);
  self->waits_at = nullptr;
}

inline int lane() { return self->index.x % 32; }

// Gives a function from a lane to what that lane passed here.
template <typename T>
auto exchange(const T& value) {
  static_assert(sizeof(T) <= 32);
  auto* posted = self->warp->posted[self->warp->barrier.phase % 2];
  memcpy(posted[lane()], &value, sizeof value);
  wait(self->warp->barrier, arrive(self->warp->barrier));
  return [posted](int from) { T got; memcpy(&got, posted[from], sizeof got); return got; };
}

inline float from_fp16(u16 bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                                         : ldexpf(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

inline u32 to_fp16(float value) {
  const float magnitude = fabsf(value);
  const u32 sign = std::signbit(value) << 15;
  if (!(magnitude < 65520)) return value != value ? 0x7fff : sign | 0x7c00;
  const int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
  return sign | ((exponent + 14 << 10) + u32(nearbyintf(ldexpf(magnitude, 10 - exponent))));
}

inline float half(u32 pair, int index) {
  if (config::kFp16) return from_fp16(pair >> 16 * index);
  const u32 bits = index ? pair & 0xffff0000u : pair << 16;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

static void (*body)();

inline void run_thread() {
  body();
  self->done = true;
  for (Meeting* b : {&self->warp->barrier, &self->block->barrier, &cluster}) --b->members, settle(*b);
  if (!self->block->barrier.members) self->block->memory.assign(self->block->memory.size(), char(0xff));
}

// Returns 0, or 1 for a deadlock, or 2 for a misaligned copy.
inline int run(void (*kernel)(), Dim size, unsigned threads, unsigned cluster_size, int shared_bytes) {
  constexpr size_t kStack = 64 << 10;
  char* const stacks = new char[threads * cluster_size * kStack];
  body = kernel, grid = size, misaligned = false;
  bool stuck = false;
  for (unsigned first = 0; first < size.x * size.y * size.z && !stuck; first += cluster_size) {
    std::vector<Thread> all(threads * cluster_size);
    blocks.assign(
        cluster_size,
        {{int(threads)}, {}, std::vector<char>(shared_bytes + 1024, char(0xff)), {threads / 32, {{32}}}});
    cluster = {int(all.size())};
    for (unsigned i = 0; i < all.size(); ++i) {
      Thread& t = all[i];
      const unsigned block = first + i / threads;
      t.index = {i % threads}, t.block = &blocks[i / threads], t.warp = &t.block->warps[i % threads / 32];
      t.block->index = {block % size.x, block / size.x % size.y, block / size.x / size.y};
      getcontext(&t.context);
      t.context.uc_stack = {stacks + i * kStack, 0, kStack}, t.context.uc_link = &scheduler;
      makecontext(&t.context, run_thread, 0);
    }
    while (cluster.members && !stuck) {
      stuck = true;
      for (unsigned warp = 0; warp < all.size(); warp += 32) {
        for (bool moved = true; moved;) {
          moved = false;
          for (self = &all[warp]; self < &all[warp] + 32; ++self) {
            const bool blocked = self->waits_at && self->waits_at->phase == self->waits_in;
            if (self->done || (blocked && (!self->or_for || self->or_for->empty()))) continue;
            swapcontext(&scheduler, &self->context);
            moved = true, stuck = false;
          }
        }
      }
    }
  }
  delete[] stacks;
  return stuck ? 1 : misaligned ? 2 : 0;
}

inline char* memory_of(Block& block) {
  return block.memory.data() + -reinterpret_cast<uintptr_t>(block.memory.data()) % 1024;
}

}  // namespace emulator

#define threadIdx (emulator::self->index)
#define blockIdx (emulator::self->block->index)
#define gridDim (emulator::grid)
#define __expf expf
#define __log2f log2f

inline void __syncthreads() {
  emulator::wait(emulator::self->block->barrier, emulator::arrive(emulator::self->block->barrier));
}
inline int __syncthreads_count(bool counts) {
  int& count = emulator::self->block->count;
  count += counts, __syncthreads();
  const int total = count;
  __syncthreads(), count = 0, __syncthreads();
  return total;
}
template <typename T>
T atomicAdd(T* to, T value) { return (*to += value) - value; }
inline u32 __float_as_uint(float value) { u32 bits; memcpy(&bits, &value, 4); return bits; }
inline void __nanosleep(u32) {}
inline void __syncwarp() { emulator::exchange(0); }
template <typename T>
T __shfl_xor_sync(u32, T value, int bit) { return emulator::exchange(value)(emulator::lane() ^ bit); }
template <typename T>
T __shfl_sync(u32, T value, int from) { return emulator::exchange(value)(from); }
inline u32 __ballot_sync(u32, bool set) {
  const auto of = emulator::exchange(set);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= u32(of(lane)) << lane;
  return bits;
}
inline u32 warp_max(u32 value) {
  const auto of = emulator::exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = std::max(value, of(lane));
  return value;
}
inline u32 __byte_perm(u32 low, u32 high, u32 picks) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) picked |= ((u64(high) << 32 | low) >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}
inline u32 warp_min(u32 value) { return ~warp_max(~value); }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline void atomicMax(u64* to, u64 value) { *to = std::max(*to, value); }
inline float __uint_as_float(u32 bits) { float value; memcpy(&value, &bits, 4); return value; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sin(x * M_PI), *cosine = cos(x * M_PI); }

inline char* shared_memory() { return emulator::memory_of(*emulator::self->block); }
template <typename T>
T pinned(T value) { return value; }
template <int kCount>
void sync_threads() {
  emulator::Meeting& some = emulator::self->block->some;
  some.members = kCount, emulator::wait(some, emulator::arrive(some));
}

inline void release_dependents() {}
inline void wait_for_producer() {}
inline void cluster_arrive() { emulator::self->cluster_phase = emulator::arrive(emulator::cluster); }
inline void publish_shared() {}
inline void cluster_wait() { emulator::wait(emulator::cluster, emulator::self->cluster_phase); }

template <typename T>
T* in_block(int rank, T* pointer) {
  return (T*)(emulator::memory_of(emulator::blocks.at(rank)) + ((char*)pointer - shared_memory()));
}

inline void copy_async(void* to, const void* from, bool valid) {
  emulator::misaligned |= (uintptr_t(to) | uintptr_t(from)) % 16 != 0;
  memset(to, 0xff, 16);
  emulator::self->groups.back().push_back({to, valid ? from : nullptr});
}

inline void copy_async_if(bool wanted, void* to, const void* from, bool valid = true) {
  if (wanted) copy_async(to, from, valid);
}

template <int kBytes>
void copy_few_async_if(bool wanted, void* to, const void* from, int bytes) {
  if (!wanted) return;
  emulator::misaligned |= (uintptr_t(to) | uintptr_t(from)) % kBytes != 0 || bytes < 0 || bytes > kBytes;
  memset(to, 0xff, kBytes);
  emulator::self->groups.back().push_back({to, from, kBytes, bytes});
}

inline void commit_copies() { emulator::self->groups.emplace_back(); }

inline void land(const std::vector<emulator::Copy>& group) {
  for (const auto& copy : group) {
    memset(copy.to, 0, copy.bytes);
    if (copy.from) memcpy(copy.to, copy.from, copy.read);
  }
}

template <int kPending>
void wait_for_copies() {
  for (auto& groups = emulator::self->groups; groups.size() > kPending + 1; groups.pop_front())
    land(groups.front());
}

inline void prefetch_to_l2(const void*) {}
inline void prefetch_to_l2(const void* from, int bytes) {
  emulator::misaligned |= (uintptr_t(from) | bytes) % 16 != 0;
}

// Every other block peeks at a value that is about to change.
template <typename T>
T peek(const T* from) { return *from - blockIdx.x % 2; }

inline float load_from_l2(const float* from) { return *from; }

inline void store_once(float* to, const float (&value)[4]) {
  emulator::misaligned |= uintptr_t(to) % 16 != 0;
  memcpy(to, value, 16);
}

inline bool is_elected() { return emulator::lane() == 0; }

// As tensor_map in __init__.py packs it.
struct alignas(64) TensorMap {
  const char* start;
  i64 rows, panels, stride, box_rows, box_panels, line_bytes, unused[9];
};

// A phase ends when all have arrived and the bytes are in. Copies land only once somebody waits.
struct Barrier {
  u64 state;

  emulator::Mailbox& box() { return emulator::self->block->mailboxes.at(this); }
  void start(int arrivals) { emulator::self->block->mailboxes[this] = {{arrivals}}; }
  void arrive() { emulator::arrive(box().meeting); }
  void arrive_expecting(int bytes) { box().bytes += bytes, ++box().deferred; }
  void arrive_when_copied() {
    box().copies.push_back([group = std::move(emulator::self->groups.back())] { return land(group), 0; });
    emulator::self->groups.back().clear(), ++box().deferred;
  }

  void wait(int phase) {
    for (emulator::Mailbox& b = box(); b.meeting.phase % 2 == (phase & 1);) {
      const bool due = !b.copies.empty();
      for (const auto& copy : b.copies) b.bytes -= copy();
      b.copies.clear();
      if (due && !b.bytes)
        for (; b.deferred; --b.deferred) arrive();
      else emulator::wait(b.meeting, b.meeting.phase, &b.copies);
    }
  }
};

inline void send(int rank, float* to, float value, Barrier& barrier) {
  float* const there = in_block(rank, to);
  emulator::blocks.at(rank).mailboxes.at(in_block(rank, &barrier)).copies.push_back([=] {
    return *there = value, 4;
  });
}

inline void publish_barriers() {}
inline void publish_to_engines() {}
inline void prefetch_map(const TensorMap&) {}

inline void copy_box(void* to, const TensorMap& map, int row, int panel, Barrier& barrier, bool = false) {
  emulator::misaligned |= uintptr_t(to) % 128 || (uintptr_t(map.start) | map.stride) % 16;
  const int width = map.line_bytes, bytes = map.box_rows * map.box_panels * width;
  memset(to, 0xff, bytes);
  barrier.box().copies.push_back([=] {
    for (int i = 0; i < bytes; i += 16) {
      const i64 r = row + i / width % map.box_rows, p = panel + i / width / map.box_rows;
      const uintptr_t at = uintptr_t(to) + i;
      char* const chunk = reinterpret_cast<char*>(at ^ (at >> 3 & (width - 16)));
      if (r >= map.rows || p >= map.panels) memset(chunk, 0, 16);
      else memcpy(chunk, map.start + r * map.stride + p * width + i % width, 16);
    }
    return bytes;
  });
}

inline void load_matrices(u32 (&m)[4], const void* row) {
  struct Row { u32 pairs[4]; };
  const auto rows = emulator::exchange(*static_cast<const Row*>(row));
  for (int i = 0; i < 4; ++i) m[i] = rows(8 * i + emulator::lane() / 4).pairs[emulator::lane() % 4];
}

inline void store_matrices(void* row, const u32 (&m)[4]) {
  const auto rows = emulator::exchange(static_cast<u32*>(row));
  for (int i = 0; i < 4; ++i) rows(8 * i + emulator::lane() / 4)[emulator::lane() % 4] = m[i];
}

inline u32 transpose_matrix(u32 m) {
  const auto pairs = emulator::exchange(m);
  const int column = emulator::lane() / 4, row = emulator::lane() % 4 * 2;
  const auto at = [&](int r) { return pairs(r * 4 + column / 2) >> column % 2 * 16 & 0xffff; };
  return at(row) | at(row + 1) << 16;
}

inline void load_matrices_transposed(u32 (&m)[4], const void* row) {
  load_matrices(m, row);
  for (u32& matrix : m) matrix = transpose_matrix(matrix);
}

inline void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Fragments { u32 a[4], b[2]; };
  const auto of = emulator::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  for (int i = 0; i < 4; ++i) {
    const int row = emulator::lane() / 4, column = emulator::lane() % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k)
      c[i] += emulator::half(of(row * 4 + k % 8 / 2).a[i / 2 + k / 8 * 2], k % 2) *
              emulator::half(of(column * 4 + k % 8 / 2).b[k / 8], k % 2);
  }
}

inline void mma_of_eight(float (&c)[4], u32 a0, u32 a1, u32 b) { mma(c, {a0, a1, 0, 0}, b, 0); }

using emulator::from_fp16;

template <bool kFp16 = config::kFp16>
u32 pack_pair(float low, float high) {
  const auto round = [](float value) -> u32 {
    if (kFp16) return emulator::to_fp16(value);
    u32 bits;
    memcpy(&bits, &value, 4);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline u32 fma_pair(u32 a, u32 b, u32 c) {
  const auto one = [&](int i) {
    return fmaf(emulator::half(a, i), emulator::half(b, i), emulator::half(c, i));
  };
  return pack_pair(one(0), one(1));
}

inline u32 pick_bits(u32 a, u32 b, u32 mask) { return a & mask | b & ~mask; }
inline u32 spread_half(u32 pair, int half) { return (pair >> 16 * half & 0xffff) * 0x10001; }

inline u32 widen_bytes(u32 word, int half) {
  const auto one = [&](int i) { return u32(u16(int8_t(word >> 8 * i))); };
  return one(2 * half) | one(2 * half + 1) << 16;
}
