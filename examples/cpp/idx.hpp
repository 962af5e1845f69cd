// Reads a data set in MNIST's four IDX files, gzipped or not.
#pragma once

#include <ATen/ATen.h>
#include <zlib.h>

#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace idx {

constexpr int64_t kImageWidth = 28, kClassCount = 10;
constexpr double kMean = 0.1307, kStandardDeviation = 0.3081;  // Of the pixels of MNIST's training set.

struct Samples {
  at::Tensor images;  // Normalised, float32[n, 1, 28, 28].
  at::Tensor labels;  // int64[n].
};

[[noreturn]] void throw_error(const std::filesystem::path& path, const auto&... cause) {
  throw std::runtime_error(c10::str(path.string(), ": ", cause...));
}

inline std::filesystem::path find_file(const std::filesystem::path& uncompressed_path) {
  for (const auto& path : {uncompressed_path.string(), uncompressed_path.string() + ".gz"}) {
    if (std::filesystem::is_regular_file(path)) return path;
  }
  throw_error(uncompressed_path, "no such file, with or without .gz");
}

// zlib passes a file that is not gzipped through unchanged.
inline std::vector<uint8_t> read_file(const std::filesystem::path& path) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw_error(path, "cannot be opened");
  std::vector<uint8_t> bytes, chunk(1 << 20);
  for (int count; (count = gzread(file.get(), chunk.data(), chunk.size())) > 0;) {
    bytes.insert(bytes.end(), chunk.begin(), chunk.begin() + count);
    if (count < std::ssize(chunk)) break;  // From zlib 1.3.2, one more read would clear the error.
  }
  int status;
  gzerror(file.get(), &status);
  if (status == Z_BUF_ERROR) throw_error(path, "truncated in the middle of its gzip stream");
  if (status != Z_OK) throw_error(path, "unreadable or corrupt gzip data");
  return bytes;
}

// Returns the data of a file that contains any number of items of this `shape`.
inline at::Tensor parse_file(const std::filesystem::path& path, std::vector<int64_t> shape) {
  auto bytes = read_file(path);
  const auto read_word = [&](size_t index) {  // The header is big-endian 32-bit words: magic number, then shape.
    if (bytes.size() < 4 * (index + 1)) throw_error(path, "truncated in the middle of its header");
    int64_t value = 0;
    for (size_t i = 0; i < 4; ++i) value = value << 8 | bytes[4 * index + i];
    return value;
  };
  const int64_t ndim = std::ssize(shape) + 1;
  if (read_word(0) != 0x800 + ndim) throw_error(path, "not an IDX file of ", ndim, "-dimensional bytes");
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (read_word(axis + 2) != shape[axis]) throw_error(path, "the item shape is not ", at::IntArrayRef(shape));
  }
  shape.insert(shape.begin(), read_word(1));
  const int64_t header_bytes = 4 * (ndim + 1), actual_bytes = std::ssize(bytes) - header_bytes;
  if (const int64_t expected_bytes = c10::multiply_integers(shape); actual_bytes != expected_bytes) {
    const auto* cause = actual_bytes < expected_bytes ? "truncated" : "corrupt";
    throw_error(path, cause, ", with ", actual_bytes, " bytes of data, not ", expected_bytes);
  }
  if (actual_bytes == 0) throw_error(path, "the file has no items");
  return at::from_blob(bytes.data() + header_bytes, shape, at::kByte).clone();
}

// `split` is "train" or "t10k".
inline Samples load_samples(const std::filesystem::path& directory, const std::string& split) {
  const auto images = parse_file(find_file(directory / (split + "-images-idx3-ubyte")), {kImageWidth, kImageWidth});
  const auto labels_path = find_file(directory / (split + "-labels-idx1-ubyte"));
  const auto labels = parse_file(labels_path, {}).to(at::kLong);
  const int64_t label_count = labels.size(0), image_count = images.size(0);
  if (label_count != image_count) throw_error(labels_path, label_count, " labels for ", image_count, " images");
  const auto max_label = labels.max().item<int64_t>();
  if (max_label >= kClassCount) throw_error(labels_path, "label ", max_label, " is greater than ", kClassCount - 1);
  return {images.unsqueeze(1).to(at::kFloat).div_(255).sub_(kMean).div_(kStandardDeviation), labels};
}

}  // namespace idx
