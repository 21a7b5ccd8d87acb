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
static PyObject* fold(PyObject* module, PyObject* args) {
  PyObject *owners, *peaks, *kinds;
  Py_buffer row, flags;
  Py_ssize_t first;
  double scale;
  int is_large = 0;
  if (!PyArg_ParseTuple(args, "w*w*nO!O!O!d", &row, &flags, &first, &PyList_Type, &owners, &PyList_Type, &peaks,
                        &PyList_Type, &kinds, &scale)) {
    return NULL;
  }
  float* cells = row.buf;
  const Py_ssize_t length = Py_MIN(row.len / (Py_ssize_t)sizeof *cells, flags.len);
  const Py_ssize_t count = Py_MIN(PyList_GET_SIZE(owners), Py_MIN(PyList_GET_SIZE(peaks), PyList_GET_SIZE(kinds)));
  for (Py_ssize_t slot = 0; slot < count; ++slot) {
    const Py_ssize_t column = column_of(PyList_GET_ITEM(owners, slot)), cell = first + column;
    if (first < 0 || column < 0 || cell >= length) {
      PyErr_SetString(PyExc_IndexError, "the journal has no such cell");
      break;
    }
    const long kind = PyLong_AsLong(PyList_GET_ITEM(kinds, slot));
    const double peak = PyFloat_AsDouble(PyList_GET_ITEM(peaks, slot)) / scale;
    if (kind != NOT_MEASURED) ((char*)flags.buf)[cell] |= (char)(MEASURED | kind << KIND_SHIFT);
    if (peak > cells[cell]) cells[cell] = peak < FLT_MAX ? (float)peak : FLT_MAX;
    if (F16 <= kind && kind <= F64) is_large |= peak > PyFloat_AS_DOUBLE(PyTuple_GET_ITEM(shared.large_by_kind, kind));
  }
  PyBuffer_Release(&row);
  PyBuffer_Release(&flags);
  return PyErr_Occurred() ? NULL : PyBool_FromLong(is_large);
}

PyMethodDef row_functions[] = {{"fold", fold, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
