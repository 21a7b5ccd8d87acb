// The twin of `trainable_among` in capture/inventory.py.
#include "native.h"

enum { HOLDER = 2, KEY = 3 };  // fields of an Item

static int add_if_trainable(PyObject* chosen, PyObject* found, PyObject* item) {
  if (!IS(item, Item)) {
    PyErr_Format(PyExc_TypeError, "%R is no item", item);
    return -1;
  }
  PyObject* tensor = PyDict_GetItem(PyTuple_GET_ITEM(item, HOLDER), PyTuple_GET_ITEM(item, KEY));
  if (!tensor || tensor == Py_None) return 0;
  Py_INCREF(tensor);
  int status = truth_of(PyObject_GetAttr(tensor, name.stop_gradient));
  if (status == 0) status = PyList_Append(chosen, item) < 0 ? -1 : PyList_Append(found, tensor);
  Py_DECREF(tensor);
  return status;
}

static PyObject* trainable_among(PyObject* module, PyObject* given) {
  PyObject *items = PySequence_Tuple(given), *chosen = PyList_New(0), *found = PyList_New(0);
  int status = items && chosen && found ? 0 : -1;
  for (Py_ssize_t index = 0; status >= 0 && index < PyTuple_GET_SIZE(items); ++index) {
    status = add_if_trainable(chosen, found, PyTuple_GET_ITEM(items, index));
  }
  Py_XDECREF(items);
  if (status < 0) Py_CLEAR(found);
  return pair_of(chosen, found);
}

PyMethodDef inventory_functions[] = {{"trainable_among", trainable_among, METH_O, NULL}, {NULL, NULL, 0, NULL}};
