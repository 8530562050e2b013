// Reads a modelfmt container as docs/format.md describes, on POSIX with only FlatBuffers' headers.
//
//   flatc --cpp -o build schema/model.fbs
//   g++ -std=c++17 -O2 -I build docs/cpp/read_model.cpp -o build/read_model
//   build/read_model FILE [WEIGHT [MODEL]]
//
// Prints each model's inputs, outputs and program, then the named weight of MODEL or of the first
// model. "?" is unknown. It checks no digest: the two comments marked BLAKE3 say where to add that.

#define _FILE_OFFSET_BITS 64  // A container may be larger than a 32-bit board's address space.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <iomanip>
#include <iostream>
#include <stdexcept>
#include <string_view>

#include "model_generated.h"

using namespace modelfmt::schema;
using flatbuffers::VectorLength;  // 0 for an absent vector.

void require(bool condition, const char* problem) {
  if (!condition) throw std::runtime_error(problem);
}

// Never adds offset and size, whose sum could wrap around.
bool fits(uint64_t offset, uint64_t size, uint64_t end) {
  return offset <= end && size <= end - offset;
}

// The Verifier knows nothing of indices, and lets a vector of 8-byte numbers be misaligned.
template <class T>
auto at(const flatbuffers::Vector<T>* vector, uint32_t index) {
  require(index < VectorLength(vector), "an index is out of range");
  require(reinterpret_cast<uintptr_t>(vector->Data()) % sizeof(T) == 0, "a vector is misaligned");
  return vector->Get(index);
}

uint32_t crc32(const uint8_t* data, size_t size) {  // zlib's, bit by bit: short rather than fast.
  uint32_t crc = ~0u;
  for (size_t i = 0; i < size; ++i) {
    crc ^= data[i];
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320 : 0);
  }
  return ~crc;
}

// A read-only mapping of a range that is known to lie in the file.
class Mapping {
 public:
  // `skip_` is 0 for a program, except on a kernel whose pages are larger than 16 KiB.
  Mapping(int fd, uint64_t offset, uint64_t size)
      : skip_(offset % sysconf(_SC_PAGESIZE)), size_(size) {
    require(fits(skip_, size, SIZE_MAX), "a range is too large to map");
    if (size == 0) return;  // mmap refuses an empty range.
    void* base = mmap(nullptr, skip_ + size_, PROT_READ, MAP_PRIVATE, fd, offset - skip_);
    if (base == MAP_FAILED) throw std::runtime_error(std::strerror(errno));
    data_ = static_cast<uint8_t*>(base) + skip_;
  }
  ~Mapping() { if (data_) munmap(data_ - skip_, skip_ + size_); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  const uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  size_t skip_, size_;
  uint8_t* data_ = nullptr;
};

struct Header { uint64_t length, metadata_offset, metadata_length; };

Header read_header(int fd) {  // Steps 1 to 3.
  std::array<uint8_t, 512> bytes{}, previous{};
  auto number = [&](int offset, int width) {
    uint64_t value = 0;
    while (width--) value = value << 8 | bytes[offset + width];
    return value;
  };
  for (;; previous = bytes) {  // Again only if an editor replaced the header during the read.
    const ssize_t count = pread(fd, bytes.data(), bytes.size(), 0);
    if (count < 0) throw std::runtime_error(std::strerror(errno));
    require(std::memcmp(bytes.data(), "\x89MFT\r\n\x1a\n", 8) == 0, "not a modelfmt container");
    require(count >= 128, "truncated");
    require(number(12, 4) >= 128 && number(12, 4) <= uint64_t(count), "bad header length");
    auto zeroed = bytes;
    std::memset(&zeroed[16], 0, 4);
    if (crc32(zeroed.data(), number(12, 4)) == number(16, 4)) break;
    require(bytes != previous, "the header's checksum is wrong");
  }
  require(number(8, 2) == 1, "unsupported major version");  // Any minor version can be read.
  require(number(20, 4) == 1, "unsupported digest algorithm");
  require(number(24, 8) == 0, "unsupported required feature");

  struct stat status;
  require(fstat(fd, &status) == 0, "cannot take the file's size");
  const uint64_t end = number(32, 8), offset = number(40, 8), length = number(48, 8);
  require(end <= uint64_t(status.st_size), "truncated");
  require(offset >= number(12, 4) && offset % 64 == 0 && offset < end && length == end - offset &&
              length <= 1 << 30, "bad metadata range");
  return {number(12, 4), offset, length};
}

template <class... Columns>
bool have_rows(size_t rows, Columns... columns) { return ((VectorLength(columns) == rows) && ...); }

const Container& verify(const Mapping& metadata) {  // Step 4.
  // BLAKE3: first compare the digest of `metadata` with bytes 56 to 87 of the header.
  flatbuffers::Verifier::Options options;
  options.max_tables += metadata.size() / 4;  // The default is less than the format allows.
  flatbuffers::Verifier verifier(metadata.data(), metadata.size(), options);
  require(VerifyContainerBuffer(verifier), "the metadata is not a valid FlatBuffer");
  const Container& root = *GetContainer(metadata.data());
  require(VectorLength(root.models()) > 0, "there is no model");
  if (const SegmentIndex* s = root.segments()) {
    const size_t rows = VectorLength(s->offset()), coded = s->codec() ? rows : 0;
    require(have_rows(rows, s->size()) && have_rows(32 * rows, s->digests()) &&
                have_rows(coded, s->codec(), s->stored_size(), s->chunk_size()) &&
                have_rows(coded, s->element_width()) && have_rows(32 * coded, s->stored_digests()) &&
                have_rows(s->checksums() ? rows : 0, s->checksums()),
            "the segments' columns differ in length");
  }
  for (const Model* model : *root.models()) {
    const WeightIndex* w = model->weights();
    if (!w) continue;
    const size_t rows = VectorLength(w->name_ends());
    require(have_rows(rows, w->sorted_rows(), w->kind(), w->segment(), w->size()) &&
                have_rows(w->offset() ? rows : 0, w->offset()) &&
                have_rows(w->file() ? rows : 0, w->file(), w->file_offset()),
            "the weights' columns differ in length");
  }
  return root;
}

uint32_t find_weight(const WeightIndex* index, std::string_view wanted) {  // Returns its row.
  uint32_t low = 0, high = index ? VectorLength(index->sorted_rows()) : 0;
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2, row = at(index->sorted_rows(), middle);
    const uint32_t end = at(index->name_ends(), row);
    const uint32_t start = row ? at(index->name_ends(), row - 1) : 0;
    require(index->names() && start <= end && end <= index->names()->size(), "bad name range");
    const auto* names = reinterpret_cast<const char*>(index->names()->data());
    // string_view compares unsigned bytes, also where char is signed.
    const int order = std::string_view(names + start, end - start).compare(wanted);
    if (order == 0) return row;
    if (order < 0) low = middle + 1; else high = middle;
  }
  throw std::runtime_error("no such weight");
}

// A name from a file must not steer the terminal, so all but printable ASCII is escaped.
std::string text(const flatbuffers::String* string) {
  if (!string) return "?";
  std::string shown;
  for (unsigned char c : string->string_view()) {
    if (c >= ' ' && c <= '~') shown += c;
    else shown += {'\\', 'x', "0123456789abcdef"[c >> 4], "0123456789abcdef"[c & 15]};
  }
  return shown;
}

template <class T>
void print_numbers(const char* label, const flatbuffers::Vector<T>* numbers) {
  std::cout << ' ' << label << (numbers ? " [" : " ?");
  for (uint32_t i = 0; i < VectorLength(numbers); ++i)
    std::cout << (i ? "," : "") << at(numbers, i);
  if (numbers) std::cout << ']';
}

void print_tensors(const char* side, const Model& model, decltype(model.inputs()) tensors) {
  for (uint32_t i = 0; i < VectorLength(tensors); ++i) {
    const Tensor* tensor = at(tensors, i);
    std::cout << "  " << side << ' ' << text(tensor->name()) << ": " << text(tensor->dtype());
    print_numbers("shape", tensor->shape());
    print_numbers("stride", tensor->stride());
    for (uint32_t j = 0; tensor->name() && j < VectorLength(model.quant_info()); ++j) {
      const Quant* quant = at(model.quant_info(), j);
      if (quant->scale() && quant->tensor()->string_view() == tensor->name()->string_view())
        print_numbers("scale", quant->scale());
    }
    std::cout << '\n';
  }
}

class Reader {
 public:
  explicit Reader(int fd)
      : fd_(fd), header_(read_header(fd)),
        metadata_(fd, header_.metadata_offset, header_.metadata_length), root_(verify(metadata_)) {}

  const auto& models() const { return *root_.models(); }

  void print_program(const Model& model) const {
    if (VectorLength(model.files()) == 0) return;
    const File* file = at(root_.files(), at(model.files(), 0));
    if (text(file->role()) != "program") return;
    std::cout << "  program " << text(file->name()) << ": ";
    if (const size_t count = VectorLength(file->segments()); count != 1)
      std::cout << file->size() << " bytes, cut into " << count << " segments: join them first\n";
    else
      print_bytes(at(file->segments(), 0), 0, file->size());
  }

  void print_weight(const Model& model, const char* name) const {
    const WeightIndex* index = model.weights();
    const uint32_t row = find_weight(index, name), segment = at(index->segment(), row);
    const Tensor* kind = at(index->kinds(), at(index->kind(), row));
    std::cout << "weight " << name << ": " << text(kind->dtype());
    print_numbers("shape", kind->shape());
    std::cout << ", ";
    if (segment == 0xFFFFFFFF)
      std::cout << "not stored plainly\n";
    else
      print_bytes(segment, index->offset() ? at(index->offset(), row) : 0, at(index->size(), row));
  }

 private:
  void print_bytes(uint32_t segment, uint64_t offset, uint64_t size) const {  // Step 5.
    const SegmentIndex* index = root_.segments();
    require(index, "there is no segment");
    const uint64_t start = at(index->offset(), segment), decoded = at(index->size(), segment);
    const bool raw = !index->codec() || at(index->codec(), segment) == Codec_Raw;
    const uint64_t stored = raw ? decoded : at(index->stored_size(), segment);
    require(start >= header_.length && start % 64 == 0 &&
                fits(start, stored, header_.metadata_offset), "bad segment range");
    require(fits(offset, size, decoded), "a weight or program lies outside its segment");
    if (!raw) {
      std::cout << size << " bytes, compressed: decode segment " << segment << " first\n";
      return;
    }
    const Mapping mapping(fd_, start, decoded);
    // BLAKE3: compare the digest of the whole mapping with the 32 bytes at 32 * segment of
    // index->digests(), or more quickly its XXH3 with index->checksums(), if that is present.
    // Then hand `bytes` to the runtime, and keep the mapping while it runs.
    const uint8_t* bytes = mapping.data() + offset;  // Inside a vendor's file, it may be unaligned.
    std::cout << size << " bytes, crc32 " << std::hex << crc32(bytes, size) << std::dec << '\n';
  }

  const int fd_;
  const Header header_;
  const Mapping metadata_;
  const Container& root_;
};

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 4) {
    std::cerr << "usage: read_model FILE [WEIGHT [MODEL]]\n";
    return 2;
  }
  const int fd = open(argv[1], O_RDONLY);
  if (fd < 0) throw std::runtime_error(std::strerror(errno));
  const Reader reader(fd);
  const Model* chosen = argc < 4 ? reader.models().Get(0) : nullptr;
  std::cout << std::setprecision(17);  // Enough to give back every double.
  for (const Model* model : reader.models()) {
    std::cout << "model " << text(model->name()) << '\n';
    print_tensors("input", *model, model->inputs());
    print_tensors("output", *model, model->outputs());
    reader.print_program(*model);
    if (!chosen && model->name()->string_view() == argv[3]) chosen = model;
  }
  require(chosen, "no such model");
  if (argc > 2) reader.print_weight(*chosen, argv[2]);
} catch (const std::runtime_error& error) {
  std::cerr << argv[1] << ": " << error.what() << '\n';
  return 3;
}
