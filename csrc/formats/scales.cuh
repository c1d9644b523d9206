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
// an aligned word. So unless the rows lie kInWords, a record has a spare half word, and ends with the offset of
// the first scale. kMore bytes follow, for the format's own use.
template <int kTaken, bool kInWords, int kMore = 0>
struct Scales {
  static constexpr int kWords = ceil_div(kTaken + 2 * !kInWords, 4);
  static constexpr int kMoreAt = 4 * (kWords + !kInWords), kRecordBytes = kMoreAt + kMore;
  static constexpr int kBytes = kRows * kRecordBytes;

  template <typename T>
  static SD_INLINE const T* of_row(const char* scales, int index, int row) {
    const char* record = scales + row * kRecordBytes;
    const int offset = kInWords ? index * kTaken & 2 : reinterpret_cast<const int*>(record)[kWords];
    return reinterpret_cast<const T*>(record + offset);
  }

  // A thread takes rows `thread`, `thread + kTeam` and so on.
  template <int kTeam>
  struct Loader {
    static constexpr int kOwn = ceil_div(kRows, kTeam);
    const char* from[kOwn];
    int pitch;

    static SD_INLINE bool has_row(int thread, int i) {
      return (i + 1) * kTeam <= kRows || thread + i * kTeam < kRows;
    }

    // A row of scales has so many bytes, and serves kServed rows, or all if that is 0.
    template <int kServed, typename RowOf>
    SD_INLINE void seek(RowOf row_of, int thread, int bytes) {
      pitch = bytes;
      SD_UNROLL for (int i = 0; i < kOwn; ++i) {
        const MatrixRow row = row_of(lesser(thread + i * kTeam, kRows - 1));
        from[i] = row.matrix.scales + u64(serving<kServed>(row.index)) * u32(pitch);
      }
    }

    // Scales past the row's end become zeros.
    SD_INLINE void request(bool wanted, char* scales, int thread, int index) const {
      SD_UNROLL for (int i = 0; i < kOwn; ++i) {
        char* const record = scales + (thread + i * kTeam) * kRecordBytes;
        const u32 at = index * kTaken, skew = (kInWords ? at : at + u32(reinterpret_cast<u64>(from[i]))) & 2;
        const char* first = kInWords ? from[i] + (at - skew) : from[i] + at - skew;
        SD_UNROLL for (int word = 0; word < kWords; ++word) {
          const int left = pitch - int(at - skew) - 4 * word;
          copy_word_async_if(wanted & has_row(thread, i), record + 4 * word, first + 4 * word,
                             left <= 0 ? 0 : kInWords ? 4 : lesser(left, 4));
        }
        if (!kInWords && has_row(thread, i)) reinterpret_cast<int*>(record)[kWords] = skew;
      }
    }
  };
};
