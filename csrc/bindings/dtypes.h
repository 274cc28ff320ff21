// ONNX Runtime's element types, by the names that numpy gives them.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "base/error.h"
#include "ort/tensor.h"

namespace kvd {

inline constexpr std::array<std::pair<std::string_view, ort::Type>, 10> kTypes{{
    {"float32", ort::Type::float32},
    {"float16", ort::Type::float16},
    {"bfloat16", ort::Type::bfloat16},
    {"float64", ort::Type::float64},
    {"int64", ort::Type::int64},
    {"int32", ort::Type::int32},
    {"int16", ort::Type::int16},
    {"int8", ort::Type::int8},
    {"uint8", ort::Type::uint8},
    {"bool", ort::Type::boolean},
}};

inline ort::Type type_named(const std::string& name) {
  for (const auto& [known, type] : kTypes) {
    if (known == name) return type;
  }
  fail(Fault::model, "Tensors of type ", name, " are not supported.");
}

inline std::string name_of(ort::Type type) {
  for (const auto& [name, known] : kTypes) {
    if (known == type) return std::string(name);
  }
  fail(Fault::model, "Tensors of ONNX type ", static_cast<int>(type), " are not supported.");
}

}  // namespace kvd
