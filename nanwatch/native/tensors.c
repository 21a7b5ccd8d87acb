// What the twins ask of a tensor, as in framework/tensors.py.
#include "native.h"

Py_ssize_t elements_of(PyObject* tensor) {
  PyObject* shape = PyObject_GetAttr(tensor, name.shape);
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
  const Py_ssize_t width = number_of(call_method(tensor, name.element_size));
  return width < 0 ? -1 : elements * width;
}

Py_ssize_t version_of(PyObject* tensor) {
  int has_version = truth_of(call_method(tensor, name.is_dense));
  if (has_version > 0) has_version = truth_of(call_with(shared.has_memory, tensor));
  return has_version > 0 ? number_of(call_with(shared.inplace_version, tensor)) : has_version;
}
