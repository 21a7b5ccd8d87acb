// The twin of `_fold` in guard/history.py.
#include "native.h"

#include <float.h>

enum { MEASURED = 4, KIND_SHIFT = 3 };  // as in storage/journal.py
enum { LAYER_OF_ITEM = 1 };

// Of a LayerInfo or an Item; -1 for anything else.
static Py_ssize_t column_of(PyObject* owner) {
  if (PyTuple_Check(owner) && PyTuple_GET_SIZE(owner) > LAYER_OF_ITEM) owner = PyTuple_GET_ITEM(owner, LAYER_OF_ITEM);
  return IS(owner, LayerInfo) ? PyLong_AsSsize_t(FIELD(owner, LayerInfo, column)) : -1;
}

// fold(row, flags, first, owners, peaks, kinds, scale)
static PyObject* fold(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 7, 7)) return NULL;
  PyObject *owners = args[3], *peaks = args[4], *kinds = args[5];
  const int has_lists = PyList_Check(owners) && PyList_Check(peaks) && PyList_Check(kinds);
  if (!has_lists || !PyMemoryView_Check(args[0]) || !PyMemoryView_Check(args[1])) {
    return PyErr_Format(PyExc_TypeError, "fold takes two views and three lists");
  }
  const Py_buffer *row = PyMemoryView_GET_BUFFER(args[0]), *flags = PyMemoryView_GET_BUFFER(args[1]);
  const Py_ssize_t first = PyLong_AsSsize_t(args[2]), length = Py_MIN(row->len / (Py_ssize_t)sizeof(float), flags->len);
  const Py_ssize_t slots = Py_MIN(PyList_GET_SIZE(owners), Py_MIN(PyList_GET_SIZE(peaks), PyList_GET_SIZE(kinds)));
  const double scale = PyFloat_AsDouble(args[6]);
  float* cells = row->buf;
  int is_large = 0;
  for (Py_ssize_t slot = 0; slot < slots; ++slot) {
    const Py_ssize_t column = column_of(PyList_GET_ITEM(owners, slot)), cell = first + column;
    if (first < 0 || column < 0 || cell >= length) return PyErr_Format(PyExc_IndexError, "the row has no such cell");
    const long kind = PyLong_AsLong(PyList_GET_ITEM(kinds, slot));
    const double peak = PyFloat_AsDouble(PyList_GET_ITEM(peaks, slot)) / scale;
    if (kind != NOT_MEASURED) ((uint8_t*)flags->buf)[cell] |= (uint8_t)(MEASURED | kind << KIND_SHIFT);
    if (peak > cells[cell]) cells[cell] = peak < FLT_MAX ? (float)peak : FLT_MAX;
    if (F16 <= kind && kind <= F64) is_large |= peak > PyFloat_AS_DOUBLE(PyTuple_GET_ITEM(shared.large_by_kind, kind));
  }
  return PyErr_Occurred() ? NULL : PyBool_FromLong(is_large);
}

PyMethodDef row_functions[] = {{"fold", FAST(fold), NULL}, {NULL, NULL, 0, NULL}};
