// Defines the twins of size_of, version, gradients_of and holds_only_tensors in framework/tensors.py.
#include "native.h"

Py_ssize_t elements_of(PyObject* tensor) {
  PyObject* shape = get_property(shared.shape, tensor);
  if (shape && !PyList_Check(shape)) {
    Py_SETREF(shape, PySequence_List(shape));
  }
  if (!shape) {
    return -1;
  }
  Py_ssize_t elements = 1;
  for (Py_ssize_t axis = 0; axis < PyList_GET_SIZE(shape); ++axis) {
    const Py_ssize_t length = PyLong_AsSsize_t(PyList_GET_ITEM(shape, axis));
    elements = length > 0 ? elements * length : 0;
  }
  Py_DECREF(shape);
  if (elements == 0 && PyErr_Occurred()) {
    return -1;
  }
  return elements;
}

Py_ssize_t size_of(PyObject* tensor) {
  const int has_memory = truth_of(call_with(shared.has_memory, tensor));
  if (has_memory <= 0) {
    return has_memory;
  }
  const Py_ssize_t elements = elements_of(tensor);
  if (elements <= 0) {
    return elements;
  }
  const Py_ssize_t width = number_of(call_with(shared.element_size, tensor));
  if (width < 0) {
    return -1;
  }
  return elements * width;
}

Py_ssize_t version_of(PyObject* tensor) {
  const int is_dense = truth_of(call_with(shared.is_dense, tensor));
  if (is_dense <= 0) {
    return is_dense;
  }
  const int has_memory = truth_of(call_with(shared.has_memory, tensor));
  if (has_memory <= 0) {
    return has_memory;
  }
  return number_of(call_with(shared.inplace_version, tensor));
}

Py_ssize_t count_tensors(PyObject* result) {
  if (!PyTuple_CheckExact(result)) {
    return -1;
  }
  Py_ssize_t count = 0;
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(result); ++index) {
    PyObject* element = PyTuple_GET_ITEM(result, index);
    if (IS(element, Tensor)) {
      ++count;
    } else if (element != Py_None) {
      return -1;
    }
  }
  return count;
}

// Implements size_of(tensor).
static PyObject* size_for_python(PyObject* module, PyObject* tensor) {
  return number_unless_failed(size_of(tensor));
}

// Implements version(tensor).
static PyObject* version_for_python(PyObject* module, PyObject* tensor) {
  return number_unless_failed(version_of(tensor));
}

// Implements gradients_of(parameters). It copies the list, and replaces each parameter in the copy by its gradient.
static PyObject* gradients_of(PyObject* module, PyObject* parameters) {
  PyObject* list = PySequence_List(parameters);
  if (!list) {
    return NULL;
  }
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(list); ++index) {
    PyObject* parameter = PyList_GET_ITEM(list, index);
    PyObject* gradient = call_with(shared.gradient, parameter);
    if (gradient == Py_None) {
      Py_SETREF(gradient, call_with(shared.gradient_of, parameter));
    }
    if (!gradient || PyList_SetItem(list, index, gradient) < 0) {
      Py_DECREF(list);
      return NULL;
    }
  }
  return list;
}

// Implements holds_only_tensors(sequence), for a sequence of tensors and Nones.
static PyObject* holds_only_tensors(PyObject* module, PyObject* sequence) {
  PyObject* elements = PySequence_Fast(sequence, "a sequence is needed");
  if (!elements) {
    return NULL;
  }
  int has_none = 0;
  for (Py_ssize_t index = 0; !has_none && index < PySequence_Fast_GET_SIZE(elements); ++index) {
    has_none = PySequence_Fast_GET_ITEM(elements, index) == Py_None;
  }
  Py_DECREF(elements);
  return PyBool_FromLong(!has_none);
}

PyMethodDef tensor_functions[] = {
    {"gradients_of", gradients_of, METH_O, NULL},
    {"holds_only_tensors", holds_only_tensors, METH_O, NULL},
    {"size_of", size_for_python, METH_O, NULL},
    {"version", version_for_python, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
