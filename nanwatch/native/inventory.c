// The twin of `trainable_among` in capture/inventory.py.
//
// After backward none of these objects is in the cache, and each leads to the next: item, holder, its keys, tensor. So
// each is fetched for a whole batch of items before the first is needed.
#include "native.h"

enum { HOLDER = 2, KEY = 3, BATCH = 32 };  // the first two are fields of an Item

static int fetch_batch(PyObject* const* items, Py_ssize_t count, PyObject** tensors) {
  for (Py_ssize_t index = 0; index < count; ++index) {
    if (!IS(items[index], Item) || !PyDict_Check(PyTuple_GET_ITEM(items[index], HOLDER))) {
      PyErr_SetString(PyExc_TypeError, "this is no item");
      return -1;
    }
    PREFETCH(((PyDictObject*)PyTuple_GET_ITEM(items[index], HOLDER))->ma_keys);
  }
  for (Py_ssize_t index = 0; index < count; ++index) {
    tensors[index] = PyDict_GetItem(PyTuple_GET_ITEM(items[index], HOLDER), PyTuple_GET_ITEM(items[index], KEY));
    PREFETCH(tensors[index]);
  }
  for (Py_ssize_t index = 0; index < count; ++index) Py_XINCREF(tensors[index]);
  return 0;
}

static int add_if_trainable(PyObject* chosen, PyObject* found, PyObject* item, PyObject* tensor) {
  if (!tensor || tensor == Py_None) return 0;
  const int is_frozen = truth_of(PyObject_GetAttr(tensor, name.stop_gradient));
  if (is_frozen) return is_frozen;
  return PyList_Append(chosen, item) < 0 ? -1 : PyList_Append(found, tensor);
}

static PyObject* trainable_among(PyObject* module, PyObject* given) {
  PyObject *items = PySequence_Tuple(given), *chosen = PyList_New(0), *found = PyList_New(0);
  int status = items && chosen && found ? 0 : -1;
  for (Py_ssize_t start = 0; status >= 0 && start < PyTuple_GET_SIZE(items); start += BATCH) {
    PyObject *tensors[BATCH], **batch = &PyTuple_GET_ITEM(items, start);
    const Py_ssize_t count = Py_MIN(BATCH, PyTuple_GET_SIZE(items) - start);
    if ((status = fetch_batch(batch, count, tensors)) < 0) break;
    for (Py_ssize_t index = 0; index < count; ++index) {
      if (status >= 0) status = add_if_trainable(chosen, found, batch[index], tensors[index]);
      Py_XDECREF(tensors[index]);
    }
  }
  Py_XDECREF(items);
  if (status < 0) Py_CLEAR(found);
  return pair_of(chosen, found);
}

PyMethodDef inventory_functions[] = {{"trainable_among", trainable_among, METH_O, NULL}, {NULL, NULL, 0, NULL}};
