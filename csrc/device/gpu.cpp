#include "device/gpu.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "base/reservation.h"

namespace kvd {
namespace {

using ort::api;
using ort::Type;

constexpr Index kWord = 4;
// ScatterND gives each row to a single GPU thread, so long rows go in pieces.
constexpr Index kPieceBytes = 256;
constexpr size_t kPiecesPerRun = 1 << 16;

size_t in_words(size_t size) { return round_up(static_cast<Index>(size), kWord); }

}  // namespace

void Gpu::start(const std::string& mover) {
  perform([&] {
    // A session first: with a bad driver, that is an error, while an allocation would abort.
    ort::SessionSettings settings;
    settings.graph = mover;
    settings.attach = [this](OrtSessionOptions* options) { attach(options, Purpose::memory); };
    mover_ = std::make_unique<ort::Session>(settings);
    require(!mover_->wants_on_host("source") && !mover_->wants_on_host("target"), Fault::device,
            "The provider did not take any work.");
    allocator_ = ort::create<OrtAllocator>(api().CreateAllocator, mover_->handle(), memory_info());
  });
}

void Gpu::stop() {
  dispose([allocator = allocator_.release(), mover = mover_.release()] {
    const std::unique_ptr<ort::Session> last(mover);
    const ort::Owned<OrtAllocator> first(allocator);
  });
}

Buffer Gpu::allocate(size_t size) {
  const auto padded =
      static_cast<size_t>(round_up(std::max<Index>(static_cast<Index>(size), 1), 16));
  void* address = take_memory(padded);
  const auto require_room = [padded](bool has_room) {
    require(has_room, Fault::device, "The device is out of memory: it has no room for ",
            padded >> 20, " MiB more.");
  };
  require_room(address != nullptr);
  const auto release = [self = shared_from_this()](void* memory) {
    self->dispose([&] { self->give_back(memory); });
  };
  Buffer buffer{{address, release}, {static_cast<std::byte*>(address), padded}};
  require_room(prepare(buffer));
  return buffer;
}

void* Gpu::take_memory(size_t size) {
  void* address = nullptr;
  const ort::Owned<OrtStatus> status(api().AllocatorAlloc(allocator_.get(), size, &address));
  return status == nullptr ? address : nullptr;
}

void Gpu::give_back(void* memory) {
  const ort::Owned<OrtStatus> status(api().AllocatorFree(allocator_.get(), memory));
}

bool Gpu::prepare(const Buffer& buffer) {
  zero(buffer, buffer.bytes.size());
  return true;
}

void Gpu::zero(const Buffer& buffer, size_t size) {
  if (size == 0) return;
  // Fresh pages read as zeros, and unlike staging memory they are given back.
  const Reservation zeros(in_words(size));
  const Transfer staged{&buffer, zeros.bytes().first(in_words(size))};
  copy(Way::to_device, {&staged, 1});
}

void Gpu::upload(std::span<const Transfer> transfers) {
  size_t total = 0;
  for (const Transfer& transfer : transfers) total += in_words(transfer.host.size());
  std::byte* next = staging(total);
  std::vector<Transfer> staged;
  for (const auto& [buffer, host] : transfers) {
    if (host.empty()) continue;
    std::ranges::copy(host, next);
    staged.push_back({buffer, {next, in_words(host.size())}});
    next += in_words(host.size());
  }
  if (!staged.empty()) copy(Way::to_device, staged);
}

void Gpu::download(Transfer transfer) {
  const size_t size = transfer.host.size();
  if (size == 0) return;
  const Transfer staged{transfer.buffer, {staging(in_words(size)), in_words(size)}};
  copy(Way::to_host, {&staged, 1});
  std::ranges::copy(staged.host.first(size), transfer.host.begin());
  downloaded += size;
}

void Gpu::copy_rows(const Buffer& from, const Buffer& to, Index row_bytes,
                    std::span<const RowRun> runs) {
  require(row_bytes % kWord == 0, Fault::device, "A cache whose tokens lie ", row_bytes,
          " bytes apart cannot be moved on a GPU. Use device=\"cpu\".");
  const Index piece_bytes = std::gcd(row_bytes, kPieceBytes);
  const Index each = row_bytes / piece_bytes;
  std::vector<Index> from_pieces;
  std::vector<Index> to_pieces;
  const auto flush = [&] {
    move(from, to, piece_bytes, std::exchange(from_pieces, {}), std::exchange(to_pieces, {}));
  };
  for (const RowRun& run : runs) {
    for (Index i = 0; i < run.count * each; ++i) {
      from_pieces.push_back(run.from * each + i);
      to_pieces.push_back(run.to * each + i);
      if (to_pieces.size() == kPiecesPerRun) flush();
    }
  }
  if (!to_pieces.empty()) flush();
}

void Gpu::move(const Buffer& from, const Buffer& to, Index row_bytes, std::vector<Index> from_rows,
               std::vector<Index> to_rows) {
  // The arena grows for each larger size and never shrinks, so it is shown only a few.
  from_rows.resize(std::bit_ceil(from_rows.size()), from_rows.back());
  to_rows.resize(from_rows.size(), to_rows.back());
  const auto rows_of = [&](const Buffer& buffer) {
    return view(buffer, Type::int32, {std::ssize(buffer.bytes) / row_bytes, row_bytes / kWord});
  };
  const auto list = [](std::vector<Index>& rows, const std::vector<Index>& shape) {
    return ort::view(std::as_writable_bytes(std::span(rows)), Type::int64, shape);
  };
  const ort::Value source = rows_of(from);
  const ort::Value target = rows_of(to);
  const ort::Value sources = list(from_rows, {std::ssize(from_rows)});
  const ort::Value targets = list(to_rows, {std::ssize(to_rows), 1});
  mover_->run({{"source", "target", "from", "to"},
               {source.get(), target.get(), sources.get(), targets.get()}},
              {{"result"}, {target.get()}});
}

}  // namespace kvd
