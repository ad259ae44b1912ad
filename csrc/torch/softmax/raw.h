#pragma once

#include <torch/csrc/utils/pybind.h>

namespace warpmax::ops {

// Adds the functions of warpmax.raw to `module`.
void bind_raw(pybind11::module_& module);

}  // namespace warpmax::ops
