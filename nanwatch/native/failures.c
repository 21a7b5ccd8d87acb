// A failure of nanwatch's own, in C; and the twin of `contained` in report/notices.py.
#include "native.h"

int report_failure(PyObject* handler, PyObject* first) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);
  const int status = truth_of(PyObject_CallFunctionObjArgs(handler, first, error, NULL));
  Py_XDECREF(type);
  Py_XDECREF(error);
  Py_XDECREF(traceback);
  return status;
}

// contained(part)
typedef struct {
  PyObject_HEAD
  PyObject* part;
} Contained;

static PyObject* new_contained(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  Contained* self = has_arguments(PyTuple_GET_SIZE(args), 1, 1) ? PyObject_New(Contained, type) : NULL;
  if (self) self->part = new_reference(PyTuple_GET_ITEM(args, 0));
  return (PyObject*)self;
}

static PyObject* enter_block(Contained* self, PyObject* unused) { Py_RETURN_NONE; }

// __exit__(kind, error, traceback)
static PyObject* leave_block(Contained* self, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 3, 3)) return NULL;
  if (args[1] == Py_None) Py_RETURN_FALSE;
  return PyObject_CallFunctionObjArgs(shared.contain, self->part, args[1], NULL);
}

static void free_contained(Contained* self) {
  Py_DECREF(self->part);
  PyObject_Del(self);
}

static PyMethodDef methods[] = {
    {"__enter__", (PyCFunction)enter_block, METH_NOARGS, NULL},
    {"__exit__", FAST(leave_block), NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject ContainedType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "nanwatch.native.contained",
    .tp_basicsize = sizeof(Contained),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = new_contained,
    .tp_dealloc = (destructor)free_contained,
    .tp_methods = methods,
};
