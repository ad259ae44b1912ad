// An op's arguments, results or gradients, by name.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <string>
#include <string_view>

namespace warpmax::ops {

using at::Tensor;

// None is the same as absent.
class Values {
 public:
  struct Entry {
    std::string name;
    c10::IValue value;
  };

  Values() = default;
  Values(std::initializer_list<Entry> entries) {
    for (const Entry& entry : entries) set(entry.name, entry.value);
  }

  const c10::IValue& operator[](std::string_view name) const {
    static const c10::IValue none;
    const Entry* entry = find(name);
    return entry != entries_.end() ? entry->value : none;
  }

  bool has(std::string_view name) const { return !(*this)[name].isNone(); }

  // Absent, these give an undefined tensor and false.
  Tensor tensor(std::string_view name) const {
    const c10::IValue& value = (*this)[name];
    return value.isNone() ? Tensor() : value.toTensor();
  }

  bool flag(std::string_view name) const { return has(name) && (*this)[name].toBool(); }

  // An undefined tensor counts as None.
  void set(std::string_view name, c10::IValue value) {
    if (const Entry* entry = find(name); entry != entries_.end())
      entries_.erase(const_cast<Entry*>(entry));
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return;
    entries_.push_back({std::string(name), std::move(value)});
  }

  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  const Entry* find(std::string_view name) const {
    return std::find_if(entries_.begin(), entries_.end(),
                        [&](const Entry& entry) { return entry.name == name; });
  }

  c10::SmallVector<Entry, 16> entries_;
};

}  // namespace warpmax::ops
