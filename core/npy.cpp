#include "core/npy.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "core/error.h"
#include "core/names.h"

namespace attncheck {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kDataAlignment = 64;

// In the order of DType.
const Names kTypeCodes = {"f8", "f4", "f2", "V2", "i8", "i4", "i2",
                          "i1", "u8", "u4", "u2", "u1", "b1"};

struct Header {
  std::optional<std::string> descr;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
};

// Reads {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : rest_(text) {}

  Header parse() {
    Header header;
    expect("{");
    while (!accept("}")) {
      const std::string key = quoted();
      expect(":");
      if (key == "descr") {
        header.descr = descr();
      } else if (key == "fortran_order") {
        header.fortran_order = flag();
      } else if (key == "shape") {
        header.shape = shape();
      } else {
        refuse("the .npy header has the unknown key '{}'", key);
      }
      accept(",");
    }
    if (!header.descr || !header.fortran_order || !header.shape) {
      refuse("the .npy header lacks one of 'descr', 'fortran_order' and 'shape'");
    }
    return header;
  }

 private:
  bool accept(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    const bool found = rest_.starts_with(token);
    rest_.remove_prefix(found ? token.size() : 0);
    return found;
  }

  void expect(std::string_view token) {
    if (!accept(token)) {
      refuse("the .npy header is damaged: expected {}", token);
    }
  }

  std::string_view take_until(size_t end) {
    const std::string_view taken = rest_.substr(0, end);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string quoted() {
    const std::string_view quote = accept("\"") ? "\"" : "'";
    if (quote == "'") {
      expect(quote);
    }
    const std::string_view text = take_until(rest_.find(quote));
    expect(quote);
    return std::string(text);
  }

  std::string descr() {
    if (accept("[")) {
      refuse("this is a structured array; save each field as an array of its own");
    }
    return quoted();
  }

  bool flag() {
    if (accept("True")) {
      return true;
    }
    expect("False");
    return false;
  }

  Shape shape() {
    Shape sizes;
    expect("(");
    while (!accept(")")) {
      const auto size = parse_count(take_until(rest_.find_first_not_of("0123456789")));
      if (!size) {
        refuse("the .npy header is damaged: a shape holds whole numbers from 0 to 2^53");
      }
      sizes.push_back(*size);
      accept("L");  // from Python 2
      accept(",");
    }
    return sizes;
  }

  std::string_view rest_;
};

DType dtype_of(const std::string& descr, Opaque opaque) {
  const std::string code = descr.substr(std::min(descr.find_first_not_of("<>|="), descr.size()));
  if (code.starts_with('O')) {
    refuse(
        "this holds pickled Python objects, as when NumPy is given a dict or None. Save only "
        "arrays, by name: np.savez(FILE, q=q, k=k, v=v)");
  }
  // NumPy saves the 8-bit types of ml_dtypes without their names, and --dtype then says which it
  // is.
  if (code == "V1" || code == "f1") {
    return DType::u8;
  }
  const auto known = std::find(kTypeCodes.begin(), kTypeCodes.end(), code);
  if (known == kTypeCodes.end()) {
    refuse("dtype '{}' is not supported. Supported: float64, float32, float16, integers and bool",
           descr);
  }
  const auto dtype = static_cast<DType>(known - kTypeCodes.begin());
  if (dtype == DType::bf16 && opaque == Opaque::refuse) {
    refuse(
        "its elements are 2 opaque bytes ('{}'), which is how NumPy stores bf16. If they are "
        "bf16, pass --dtype bf16",
        descr);
  }
  return dtype;
}

Tensor with_bytes_swapped(const Tensor& tensor) {
  Tensor swapped = tensor.clone();
  const int64_t width = byte_size(tensor.dtype());
  const int64_t bytes = swapped.byte_count();
  for (int64_t offset = 0; offset < bytes; offset += width) {
    std::reverse(swapped.data() + offset, swapped.data() + offset + width);
  }
  return swapped;
}

// The header's text.
std::string_view header_of(const Bytes& file) {
  const size_t length_at = kMagic.size() + 2;
  if (!is_npy(file)) {
    refuse("not a .npy array");
  }
  if (file.size < length_at + sizeof(uint32_t)) {
    refuse("truncated: {} bytes are too few for a .npy file", file.size);
  }
  const int major = static_cast<int>(file.data[kMagic.size()]);
  if (major < 1 || major > 3) {
    refuse(".npy version {} is not supported. Supported: 1, 2 and 3", major);
  }
  const size_t length_bytes = major == 1 ? sizeof(uint16_t) : sizeof(uint32_t);
  uint32_t length = 0;
  std::memcpy(&length, file.data + length_at, length_bytes);
  if (length > kMaxNpyHeaderBytes) {
    refuse("a header of {} bytes is past the limit of {}", length, kMaxNpyHeaderBytes);
  }
  const std::string_view text = file.text().substr(length_at + length_bytes, length);
  if (text.size() < length) {
    refuse("truncated: the header needs {} bytes, found {}", length, text.size());
  }
  return text;
}

struct Array {
  DType dtype;
  Shape shape;
  uint64_t offset;
  bool big_endian;
  bool fortran_order;
};

Array array_of(const Bytes& start, uint64_t file_size, Opaque opaque) {
  const std::string_view text = header_of(start);
  const Header header = HeaderParser(text).parse();
  const uint64_t offset = text.data() + text.size() - start.text().data();
  Array array{dtype_of(*header.descr, opaque), *header.shape, offset,
              header.descr->starts_with('>'), *header.fortran_order};
  const uint64_t needed = element_count(array.shape) * byte_size(array.dtype);
  const uint64_t found = file_size - offset;
  if (found < needed) {
    refuse("truncated: {} {} needs {} bytes, found {}", name_of(array.dtype),
           to_string(array.shape), needed, found);
  }
  if (found > needed) {
    refuse("{} bytes follow the array. A .npy file holds one array; use np.savez for several",
           found - needed);
  }
  return array;
}

}  // namespace

bool is_npy(const Bytes& file) {
  return file.text().starts_with(kMagic);
}

void check_npy(const Bytes& start, uint64_t file_size, Opaque opaque) {
  array_of(start, file_size, opaque);
}

Tensor parse_npy(const Bytes& file, Opaque opaque) {
  Array array = array_of(file, file.size, opaque);
  if (array.fortran_order) {
    std::reverse(array.shape.begin(), array.shape.end());
  }
  Tensor tensor = file.tensor_at(array.offset, array.dtype, array.shape);
  if (array.big_endian) {
    tensor = with_bytes_swapped(tensor);
  }
  for (int axis = 0; array.fortran_order && axis < tensor.rank() / 2; ++axis) {
    tensor = tensor.swap_axes(axis, -1 - axis);
  }
  return tensor;
}

std::optional<std::string> npy_text(const Bytes& file) {
  if (!is_npy(file) || file.size > kMaxNpyTextBytes) {
    return std::nullopt;
  }
  const std::string_view header_text = header_of(file);
  const Header header = HeaderParser(header_text).parse();
  const std::string& descr = *header.descr;
  const bool is_unicode = descr.starts_with("<U") || descr.starts_with(">U");
  if ((!is_unicode && !descr.starts_with("|S")) || element_count(*header.shape) != 1) {
    return std::nullopt;
  }
  const std::string_view data = file.text().substr(header_text.end() - file.text().begin());
  const size_t width = is_unicode ? 4 : 1;
  if (data.size() != parse_count(descr.substr(2)).value_or(0) * width) {
    refuse("truncated or damaged: {} bytes are no string of type '{}'", data.size(), descr);
  }
  std::string text;
  for (size_t at = 0; at < data.size(); at += width) {
    uint32_t letter = 0;
    std::memcpy(&letter, data.data() + at, width);
    letter = descr.starts_with('>') ? __builtin_bswap32(letter) : letter;
    text += letter < 0x80 ? static_cast<char>(letter) : '?';
  }
  // NumPy pads with zeros.
  return text.substr(0, text.find('\0'));
}

std::string to_npy(const Tensor& tensor) {
  const bool is_foreign = tensor.dtype() == DType::bf16 || tensor.dtype() > DType::boolean;
  const DType dtype = is_foreign ? DType::f32 : tensor.dtype();
  const Tensor packed = tensor.cast(dtype).contiguous();
  std::string sizes;
  for (const int64_t size : packed.shape()) {
    sizes += fmt::format("{}, ", size);
  }
  std::string header = fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({})}}",
                                   kTypeCodes[static_cast<size_t>(dtype)], sizes);
  std::string bytes = std::string(kMagic) + '\1' + '\0';
  const size_t unpadded = bytes.size() + sizeof(uint16_t) + header.size() + 1;
  header.append(kDataAlignment - unpadded % kDataAlignment, ' ');
  header += '\n';
  const auto length = static_cast<uint16_t>(header.size());
  bytes.append(reinterpret_cast<const char*>(&length), sizeof(length));
  bytes += header;
  bytes.append(reinterpret_cast<const char*>(packed.data()), packed.byte_count());
  return bytes;
}

}  // namespace attncheck
