// The scales of a panel's rows, copied from where a checkpoint has them: each row's side by side.
#pragma once

#include <gemm/quantized.cuh>

// The row of scales for a row of weights, where one serves kServed, or all if that is 0.
template <int kServed>
SD_INLINE u32 serving(u32 row) {
  if constexpr (kServed) return row / kServed;
  else return 0;
}

// A panel takes kTaken bytes of each row's scales, into a *record* of that row. The least that can be copied is
// an aligned word. So unless all lie kInWords, the record has a spare half word, and ends with the offset of the
// first scale. kMore bytes follow, for the format's own use.
template <int kTaken, bool kInWords, int kMore = 0>
struct Scales {
  static constexpr int kWords = kInWords ? kTaken / 4 : ceil_div(kTaken + 2, 4);
  static constexpr int kMoreAt = 4 * (kWords + !kInWords), kRecordBytes = kMoreAt + kMore;
  static constexpr int kBytes = kRows * kRecordBytes;

  template <typename T>
  static SD_INLINE const T* of_row(const char* scales, int row) {
    const char* record = scales + row * kRecordBytes;
    return reinterpret_cast<const T*>(record + (kInWords ? 0 : reinterpret_cast<const int*>(record)[kWords]));
  }

  // A thread takes rows `thread`, `thread + kTeam` and so on.
  template <int kTeam>
  struct Loader {
    static constexpr int kOwn = ceil_div(kRows, kTeam);
    const char* from[kOwn];
    int pitch;

    // Calls visit(i, row) for the thread's i-th row.
    template <typename Visit>
    static SD_INLINE void for_each_row(int thread, Visit visit) {
      SD_UNROLL for (int i = 0; i < kOwn; ++i)
        if ((i + 1) * kTeam <= kRows || thread + i * kTeam < kRows) visit(i, thread + i * kTeam);
    }

    // A row of scales has so many bytes, and serves kServed rows, or all if that is 0.
    template <int kServed, typename RowOf>
    SD_INLINE void seek(RowOf row_of, int thread, int bytes) {
      pitch = bytes;
      for_each_row(thread, [&](int i, int own) {
        const MatrixRow row = row_of(own);
        from[i] = row.matrix.scales + i64(serving<kServed>(row.index)) * pitch;
      });
    }

    // Scales past the row's end become zeros.
    SD_INLINE void request(char* scales, int thread, int index) const {
      for_each_row(thread, [&](int i, int row) {
        char* const record = scales + row * kRecordBytes;
        const char* first = from[i] + u32(index * kTaken);
        const int skew = kInWords ? 0 : int(reinterpret_cast<u64>(first) & 2);
        SD_UNROLL for (int word = 0; word < kWords; ++word) {
          const int left = pitch - index * kTaken + skew - 4 * word;
          copy_word_async(record + 4 * word, first - skew + 4 * word,
                          left <= 0 ? 0 : kInWords ? 4 : lesser(left, 4));
        }
        if (!kInWords) reinterpret_cast<int*>(record)[kWords] = skew;
      });
    }
  };
};
