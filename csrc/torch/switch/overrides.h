#pragma once

#include <torch/csrc/utils/pybind.h>

namespace warpmax::ops {

// Adds what warpmax.enable() needs to `module`.
void bind_switch(pybind11::module_& module);

}  // namespace warpmax::ops
