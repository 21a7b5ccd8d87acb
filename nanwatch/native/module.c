// The module nanwatch.native._compiled, and its one plain function.
#include "native.h"

struct Names name;

enum { MEASURED = 4, KIND_SHIFT = 3 };  // as in storage/journal.py

// fold(row, flags, cells, peaks, kinds): the twin of `_fold_in_python` in guard/history.py.
static PyObject* fold(PyObject* module, PyObject* args) {
  PyObject *row, *flags, *cells, *peaks, *kinds;
  if (!PyArg_ParseTuple(args, "O!YO!O!O!", &PyList_Type, &row, &flags, &PyList_Type, &cells, &PyList_Type, &peaks,
                        &PyList_Type, &kinds)) {
    return NULL;
  }
  const Py_ssize_t count = Py_MIN(PyList_GET_SIZE(cells), Py_MIN(PyList_GET_SIZE(peaks), PyList_GET_SIZE(kinds)));
  for (Py_ssize_t slot = 0; slot < count; ++slot) {
    const Py_ssize_t cell = PyLong_AsSsize_t(PyList_GET_ITEM(cells, slot));
    if (cell < 0 || cell >= PyList_GET_SIZE(row) || cell >= PyByteArray_GET_SIZE(flags)) {
      return PyErr_Format(PyExc_IndexError, "the journal has no such cell");
    }
    PyObject* peak = PyList_GET_ITEM(peaks, slot);
    const long kind = PyLong_AsLong(PyList_GET_ITEM(kinds, slot));
    const int is_higher = PyFloat_AsDouble(peak) > PyFloat_AsDouble(PyList_GET_ITEM(row, cell));
    if (PyErr_Occurred()) return NULL;
    if (kind != NOT_MEASURED) PyByteArray_AS_STRING(flags)[cell] |= (char)(MEASURED | kind << KIND_SHIFT);
    if (is_higher) {
      Py_INCREF(peak);
      PyList_SetItem(row, cell, peak);
    }
  }
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"fold", fold, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_compiled", NULL, -1, functions};

static int add_type(PyObject* module, const char* title, PyTypeObject* type) {
  if (PyType_Ready(type) < 0) return -1;
  return PyObject_SetAttrString(module, title, (PyObject*)type);
}

PyMODINIT_FUNC PyInit__compiled(void) {
#define INTERN_NAME(text) \
  if (!(name.text = PyUnicode_InternFromString(#text))) return NULL;
  NAMES(INTERN_NAME)

  WrapperType.tp_call = PyVectorcall_Call;  // not a constant to MSVC
  PyObject* module = PyModule_Create(&definition);
  if (module && (add_type(module, "Wrapper", &WrapperType) < 0 || add_type(module, "Queue", &QueueType) < 0 ||
                 add_type(module, "LayerHandler", &LayerHandlerType) < 0 ||
                 PyModule_AddStringConstant(module, "instructions", choose_instructions()) < 0)) {
    Py_CLEAR(module);
  }
  return module;
}
