// The scales of a stage's rows, copied from where a checkpoint has them: each row's side by side.
//
// A lane's small copy costs about a third as much as the codes of a row, so they are as few as can be.
#pragma once

#include <gemm/quantized.cuh>

// A row of scales serves kServed rows of weights, or all if that is 0, and starts on a multiple of kUnit
// bytes. A panel has kOfPanel bytes of it; unless kAlongK, all panels have the same. A stage copies its share
// into a *record* for each row, or for each eight that share their scales. The least that can be copied is an
// aligned word. So where kUnit is 2, a record has a spare half word, and ends with the first scale's offset.
template <int kOfPanel, int kUnit, int kServed, bool kAlongK = true>
struct Scales {
  static constexpr bool kInWords = kUnit >= 4;
  static constexpr int kTaken = kAlongK ? kDepth * kOfPanel : kOfPanel;
  static constexpr int kSharing = kServed % 8 ? 1 : 8, kRecords = kRows / kSharing;
  static constexpr int kCopyBytes = kInWords && kTaken >= 4 ? lesser(kTaken, kUnit) : 4;
  static constexpr int kCopies = ceil_div(kTaken + 2 * !kInWords, kCopyBytes);
  static constexpr int kRecordBytes = kCopies * kCopyBytes + 4 * !kInWords, kBytes = kRecords * kRecordBytes;
  static_assert((kDepth & (kDepth - 1)) == 0);

  // The panel's, for the lane's row among the warp's `eight`.
  template <typename T, typename Panel>
  static SD_INLINE const T* of_row(const Panel& panel, int eight, int start = 0) {
    const int own = kSharing == 1 ? panel.first + 8 * eight + panel.lane / 4 : panel.first / 8 + eight;
    const char* const record = panel.scales + start + own * kRecordBytes;
    const int at = kAlongK * panel.index * kOfPanel & ((kInWords && kTaken < 4 ? 4 : kTaken) - 1);
    const int skew = kInWords ? 0 : reinterpret_cast<const int*>(record)[kCopies];
    return reinterpret_cast<const T*>(record + at + skew);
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
    SD_INLINE void request(bool wanted, char* scales, int thread, int stage) const {
      SD_UNROLL for (int i = 0; i < kOwn; ++i) {
        const bool exists = (i + 1) * kTeam <= kRecords || thread + i * kTeam < kRecords;
        char* const record = scales + (thread + i * kTeam) * kRecordBytes;
        const u32 at = kAlongK * stage * kTaken;
        const u32 skew = (kInWords ? at : at + u32(reinterpret_cast<u64>(from[i]))) & 2;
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
