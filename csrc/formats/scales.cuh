// The scales of a panel's rows, copied from where a checkpoint has them: each row's side by side.
//
// A lane's small copy costs about a third as much as the codes of a row, so they are as few as can be.
#pragma once

#include <gemm/quantized.cuh>

// A row of scales serves kServed rows of weights, or all if that is 0, and starts on a multiple of kUnit
// bytes. A panel takes kTaken bytes of it, into a *record* for each row, or for each eight that share their
// scales. The least that can be copied is an aligned word. So where kUnit is 2, a record has a spare half
// word, and ends with the offset of the first scale.
template <int kTaken, int kUnit, int kServed>
struct Scales {
  static constexpr bool kInWords = kUnit >= 4;
  static constexpr int kSharing = kServed % 8 ? 1 : 8, kRecords = kRows / kSharing;
  static constexpr int kCopyBytes = kInWords && kTaken >= 4 ? lesser(kTaken, kUnit) : 4;
  static constexpr int kCopies = ceil_div(kTaken + 2 * !kInWords, kCopyBytes);
  static constexpr int kRecordBytes = kCopies * kCopyBytes + 4 * !kInWords, kBytes = kRecords * kRecordBytes;

  // `first` is a multiple of 8.
  template <typename T>
  static SD_INLINE const T* of_row(const char* scales, int index, int first, int row) {
    const char* record = scales + (kSharing == 1 ? first + row : first / 8) * kRecordBytes;
    const int offset = kInWords ? index * kTaken & 2 : reinterpret_cast<const int*>(record)[kCopies];
    return reinterpret_cast<const T*>(record + offset);
  }

  // A thread takes records `thread`, `thread + kTeam` and so on.
  template <int kTeam>
  struct Loader {
    static constexpr int kOwn = ceil_div(kRecords, kTeam);
    const char* from[kOwn];
    int pitch;

    // A row of the matrix's `tensor` has so many bytes.
    template <typename RowOf>
    SD_INLINE void seek(RowOf row_of, const char* Matrix::* tensor, int thread, int bytes) {
      pitch = bytes;
      SD_UNROLL for (int i = 0; i < kOwn; ++i) {
        const MatrixRow row = row_of(lesser(thread + i * kTeam, kRecords - 1) * kSharing);
        from[i] = row.matrix.*tensor;
        if constexpr (kServed) from[i] += u64(u32(row.index) / kServed) * u32(pitch);
      }
    }

    // Scales past the row's end become zeros.
    SD_INLINE void request(bool wanted, char* scales, int thread, int index) const {
      SD_UNROLL for (int i = 0; i < kOwn; ++i) {
        const bool exists = (i + 1) * kTeam <= kRecords || thread + i * kTeam < kRecords;
        char* const record = scales + (thread + i * kTeam) * kRecordBytes;
        const u32 at = index * kTaken, skew = (kInWords ? at : at + u32(reinterpret_cast<u64>(from[i]))) & 2;
        const char* first = kInWords ? from[i] + (at - skew) : from[i] + at - skew;
        SD_UNROLL for (int done = 0; done < kCopies * kCopyBytes; done += kCopyBytes) {
          const int left = pitch - int(at - skew) - done;
          copy_few_async_if<kCopyBytes>(wanted & exists, record + done, first + done,
                                        left <= 0 ? 0 : kInWords ? kCopyBytes : lesser(left, 4));
        }
        if (!kInWords && exists) reinterpret_cast<int*>(record)[kCopies] = skew;
      }
    }
  };
};
