// The twins of size_of, version, gradients_of and holds_only_tensors in framework/tensors.py.
#include "native.h"

Py_ssize_t elements_of(PyObject* tensor) {
  PyObject* shape = get_property(shared.shape, tensor);
  if (shape && !PyList_Check(shape)) Py_SETREF(shape, PySequence_List(shape));
  if (!shape) return -1;
  Py_ssize_t elements = 1;
  for (Py_ssize_t axis = 0; axis < PyList_GET_SIZE(shape); ++axis) {
    const Py_ssize_t size = PyLong_AsSsize_t(PyList_GET_ITEM(shape, axis));
    elements = size > 0 ? elements * size : 0;
  }
  Py_DECREF(shape);
  return !elements && PyErr_Occurred() ? -1 : elements;
}

Py_ssize_t size_of(PyObject* tensor) {
  const int has_memory = truth_of(call_with(shared.has_memory, tensor));
  const Py_ssize_t elements = has_memory > 0 ? elements_of(tensor) : has_memory;
  if (elements <= 0) return elements;
  const Py_ssize_t width = number_of(call_with(shared.element_size, tensor));
  return width < 0 ? -1 : elements * width;
}

Py_ssize_t version_of(PyObject* tensor) {
  int has_version = truth_of(call_with(shared.is_dense, tensor));
  if (has_version > 0) has_version = truth_of(call_with(shared.has_memory, tensor));
  return has_version > 0 ? number_of(call_with(shared.inplace_version, tensor)) : has_version;
}

Py_ssize_t count_tensors(PyObject* result) {
  Py_ssize_t count = PyTuple_CheckExact(result) ? 0 : -1;
  for (Py_ssize_t index = 0; count >= 0 && index < PyTuple_GET_SIZE(result); ++index) {
    PyObject* item = PyTuple_GET_ITEM(result, index);
    if (item != Py_None) count = IS(item, Tensor) ? count + 1 : -1;
  }
  return count;
}

static PyObject* size_in_python(PyObject* module, PyObject* tensor) { return number_unless_failed(size_of(tensor)); }

static PyObject* version_in_python(PyObject* module, PyObject* tensor) {
  return number_unless_failed(version_of(tensor));
}

static PyObject* gradients_of(PyObject* module, PyObject* parameters) {
  PyObject* found = PySequence_List(parameters);  // each gives its place to its gradient
  for (Py_ssize_t index = 0; found && index < PyList_GET_SIZE(found); ++index) {
    PyObject* parameter = PyList_GET_ITEM(found, index);
    PyObject* gradient = call_with(shared.gradient, parameter);
    if (gradient == Py_None) Py_SETREF(gradient, call_with(shared.gradient_of, parameter));
    if (!gradient || PyList_SetItem(found, index, gradient) < 0) Py_CLEAR(found);
  }
  return found;
}

static PyObject* holds_only_tensors(PyObject* module, PyObject* given) {
  PyObject* items = PySequence_Fast(given, "a sequence is needed");
  if (!items) return NULL;
  Py_ssize_t left = PySequence_Fast_GET_SIZE(items);
  while (left && PySequence_Fast_GET_ITEM(items, left - 1) != Py_None) --left;
  Py_DECREF(items);
  return PyBool_FromLong(!left);
}

PyMethodDef tensor_functions[] = {
    {"gradients_of", gradients_of, METH_O, NULL},
    {"holds_only_tensors", holds_only_tensors, METH_O, NULL},
    {"size_of", size_in_python, METH_O, NULL},
    {"version", version_in_python, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
