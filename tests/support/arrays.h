// Safetensors files as plain numbers.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "plan/program/program.h"

namespace blockmap::test {

struct Array {
  Shape shape;
  std::vector<double> values;
  DataType dtype = proto::VarType::FP32;
};
using Arrays = std::map<std::string, Array>;

// Between -1 and 1.
Array RandomArray(const Shape& shape, unsigned seed);
// int64, a row each.
Array IdColumn(const std::vector<double>& ids);

// Returns `path`.
std::filesystem::path WriteArrays(const std::filesystem::path& path, const Arrays& arrays);
Arrays ReadArrays(const std::filesystem::path& path);

}  // namespace blockmap::test
