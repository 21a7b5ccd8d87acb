// The twin of `_fold` in guard/history.py, for readings with no non-finite value.
#include "native.h"

#include <float.h>

enum { MEASURED = 4, KIND_SHIFT = 3 };  // as in storage/journal.py
enum { LAYER_OF_ITEM = 1 };
enum { PEAKS, SCALARS, KINDS, BAD };  // the fields of Readings
enum { ROW, FLAGS, FIRST, OWNERS, READINGS, SCALE };  // its arguments

// Of a LayerInfo or an Item; -1 for anything else.
static Py_ssize_t column_of(PyObject* owner) {
  if (PyTuple_Check(owner) && PyTuple_GET_SIZE(owner) > LAYER_OF_ITEM) owner = PyTuple_GET_ITEM(owner, LAYER_OF_ITEM);
  return IS(owner, LayerInfo) ? PyLong_AsSsize_t(FIELD(owner, LayerInfo, column)) : -1;
}

static int is_ordinary(PyObject* const* given) {
  PyObject* readings = given[READINGS];
  return PyMemoryView_Check(given[ROW]) && PyMemoryView_Check(given[FLAGS]) && PyList_Check(given[OWNERS]) &&
         PyFloat_Check(given[SCALE]) && IS(readings, Readings) && PyObject_Not(PyTuple_GET_ITEM(readings, BAD)) == 1 &&
         PyList_Check(PyTuple_GET_ITEM(readings, PEAKS)) && PyList_Check(PyTuple_GET_ITEM(readings, KINDS));
}

// fold(peaks, flags, first, owners, readings, scale)
static PyObject* fold(PyObject* module, PyObject* const* given, Py_ssize_t count) {
  if (!has_arguments(count, 6, 6)) return NULL;
  if (!is_ordinary(given)) return PyObject_Vectorcall(shared.fold, given, count, NULL);
  const Py_buffer *row = PyMemoryView_GET_BUFFER(given[ROW]), *flags = PyMemoryView_GET_BUFFER(given[FLAGS]);
  PyObject *peaks = PyTuple_GET_ITEM(given[READINGS], PEAKS), *kinds = PyTuple_GET_ITEM(given[READINGS], KINDS);
  float* cells = row->buf;
  const Py_ssize_t first = PyLong_AsSsize_t(given[FIRST]), length = Py_MIN(row->len / (Py_ssize_t)sizeof *cells, flags->len);
  const Py_ssize_t slots = Py_MIN(PyList_GET_SIZE(given[OWNERS]), Py_MIN(PyList_GET_SIZE(peaks), PyList_GET_SIZE(kinds)));
  int is_large = 0;
  for (Py_ssize_t slot = 0; slot < slots; ++slot) {
    const Py_ssize_t column = column_of(PyList_GET_ITEM(given[OWNERS], slot)), cell = first + column;
    if (first < 0 || column < 0 || cell >= length) return PyErr_Format(PyExc_IndexError, "the journal has no such cell");
    const long kind = PyLong_AsLong(PyList_GET_ITEM(kinds, slot));
    const double peak = PyFloat_AsDouble(PyList_GET_ITEM(peaks, slot)) / PyFloat_AS_DOUBLE(given[SCALE]);
    if (kind != NOT_MEASURED) ((uint8_t*)flags->buf)[cell] |= (uint8_t)(MEASURED | kind << KIND_SHIFT);
    if (peak > cells[cell]) cells[cell] = peak < FLT_MAX ? (float)peak : FLT_MAX;
    if (F16 <= kind && kind <= F64) is_large |= peak > PyFloat_AS_DOUBLE(PyTuple_GET_ITEM(shared.large_by_kind, kind));
  }
  return PyErr_Occurred() ? NULL : PyBool_FromLong(is_large);
}

PyMethodDef row_functions[] = {{"fold", FAST(fold), NULL}, {NULL, NULL, 0, NULL}};
