// The twins of size_of and version in framework/tensors.py.
#include "native.h"

Py_ssize_t elements_of(PyObject* tensor) {
  const Py_ssize_t known = elements_by_meta(tensor);
  if (known >= 0) return known;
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

static PyObject* size_in_python(PyObject* module, PyObject* tensor) { return number_unless_failed(size_of(tensor)); }

static PyObject* version_in_python(PyObject* module, PyObject* tensor) {
  return number_unless_failed(version_of(tensor));
}

PyMethodDef tensor_functions[] = {
    {"size_of", size_in_python, METH_O, NULL},
    {"version", version_in_python, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
