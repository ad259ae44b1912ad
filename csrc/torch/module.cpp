// warpmax._C. Importing it registers the ops.
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/utils/python_symnode.h>

#include "checks.h"
#include "op.h"
#include "softmax/raw.h"
#include "switch/overrides.h"

namespace warpmax::ops {
namespace {

namespace py = pybind11;

// torch.ops converts every argument by its schema, which costs more than a small kernel does.
c10::IValue from_python(py::handle object) {
  PyObject* pointer = object.ptr();
  if (object.is_none()) return {};
  if (THPVariable_CheckExact(pointer)) return THPVariable_Unpack(pointer);
  if (PyFloat_Check(pointer) != 0) return object.cast<double>();
  if (PyBool_Check(pointer) != 0) return object.cast<bool>();
  if (PyLong_Check(pointer) != 0) return object.cast<int64_t>();
  if (THPDtype_Check(pointer)) return reinterpret_cast<THPDtype*>(pointer)->scalar_type;
  if (THPVariable_Check(pointer)) return THPVariable_Unpack(pointer);
  if (PyTuple_Check(pointer) != 0 || PyList_Check(pointer) != 0)
    return object.cast<std::vector<c10::SymInt>>();
  if (torch::is_symint(object)) return object.cast<c10::SymInt>();
  return py::float_(py::reinterpret_borrow<py::object>(object)).cast<double>();
}

py::object to_python(const c10::IValue& value) {
  if (value.isNone()) return py::none();
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isDouble()) return py::cast(value.toDouble());
  if (value.isBool()) return py::cast(value.toBool());
  if (value.isList()) return py::tuple(py::cast(value.toSymIntVector()));
  return py::cast(value.toSymInt());
}

// Its text is the string's own.
Name key_of(py::handle string) {
  const char* text = PyUnicode_AsUTF8(string.ptr());
  if (text == nullptr) throw py::error_already_set();
  return Name(std::string_view(text));
}

Values from_dict(const py::dict& dict) {
  Values values;
  for (const auto& [name, value] : dict) values.add(key_of(name), from_python(value));
  return values;
}

template <class Entries>
py::dict to_dict(const Entries& entries) {
  py::dict dict;
  for (const auto& [name, value] : entries) dict[name.c_str()] = to_python(value);
  return dict;
}

py::dict call(const Op& op, const py::dict& arguments) {
  Values values = from_dict(arguments);
  {
    const py::gil_scoped_release release;
    values = op(std::move(values));
  }
  return to_dict(values);
}

py::dict keep(const Derivative& rule, const py::dict& arguments, const py::dict& results) {
  return to_dict(rule.keep(from_dict(arguments), from_dict(results)));
}

py::dict gradients(const Derivative& rule, const py::dict& kept, const py::dict& grads,
                   const py::list& wanted) {
  Names names;
  for (const py::handle name : wanted) names.push_back(key_of(name));
  return to_dict(rule.gradients(from_dict(kept), from_dict(grads), names));
}

py::list listed(const Names& names) {
  py::list list;
  for (const Name name : names) list.append(name.c_str());
  return list;
}

}  // namespace
}  // namespace warpmax::ops

PYBIND11_MODULE(_C, module) {
  using namespace warpmax::ops;
  py::class_<Derivative>(module, "Derivative", py::module_local())
      .def_property_readonly("results", [](const Derivative& rule) { return listed(rule.results); })
      .def_readonly("flag", &Derivative::flag)
      .def("keep", torch::wrap_pybind_function(keep))
      .def("gradients", torch::wrap_pybind_function(gradients));
  py::class_<Op>(module, "Op", py::module_local())
      .def_static("named", &Op::named, py::return_value_policy::reference)
      .def("call", torch::wrap_pybind_function(call))
      .def_property_readonly("defaults", [](const Op& op) { return to_dict(op.defaults()); })
      .def_property_readonly("results", [](const Op& op) { return listed(op.results()); })
      .def_property_readonly("derivative", [](const Op& op) { return op.derivative(); });
  module.def("in_forward_mode", in_forward_mode);
  module.def("is_transformed", is_transformed);
  module.def("is_writable", is_writable);
  bind_raw(module);
  bind_switch(module);
}
