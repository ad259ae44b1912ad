// An op's arguments, results or gradients, by name.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <string_view>

namespace warpmax::ops {

using at::Tensor;

// It is compared by its hash, since a call looks up a hundred. The text must outlive it.
class Name {
 public:
  consteval Name(const char* literal) : Name(std::string_view(literal)) {}
  constexpr explicit Name(std::string_view text) : text_(text.data()) {
    for (const char letter : text) hash_ = (hash_ ^ static_cast<uint8_t>(letter)) * 0x100000001B3;
  }

  constexpr const char* c_str() const { return text_; }
  constexpr bool operator==(const Name& other) const { return hash_ == other.hash_; }

 private:
  const char* text_;
  uint64_t hash_ = 0xCBF29CE484222325;  // FNV-1a
};

// None is the same as absent, and an undefined tensor counts as None.
class Values {
 public:
  struct Entry {
    Name name;
    c10::IValue value;
  };

  Values() = default;
  Values(std::initializer_list<Entry> entries) {
    for (const Entry& entry : entries) add(entry.name, entry.value);
  }

  const c10::IValue& operator[](Name name) const {
    static const c10::IValue none;
    const size_t index = find(name);
    return index != entries_.size() ? entries_[index].value : none;
  }

  bool has(Name name) const { return find(name) != entries_.size(); }

  // Absent, these give an undefined tensor and false.
  Tensor tensor(Name name) const {
    const c10::IValue& value = (*this)[name];
    return value.isNone() ? Tensor() : value.toTensor();
  }

  bool flag(Name name) const { return has(name) && (*this)[name].toBool(); }

  // For a name that it does not have.
  void add(Name name, c10::IValue value) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return;
    entries_.push_back({name, std::move(value)});
  }

  void set(Name name, c10::IValue value) {
    if (const size_t index = find(name); index != entries_.size()) entries_.erase(&entries_[index]);
    add(name, std::move(value));
  }

  size_t size() const { return entries_.size(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  size_t find(Name name) const {
    size_t index = 0;
    while (index < entries_.size() && entries_[index].name != name) ++index;
    return index;
  }

  c10::SmallVector<Entry, 24> entries_;
};

}  // namespace warpmax::ops
