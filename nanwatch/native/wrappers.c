// Wrapper(function, in_python, current, role): the twin of the wrappers in framework/ops.py and intercept.py.
// While the thread's observer has no handler for it, it calls `function`. Otherwise it calls `in_python`.
#include "native.h"

enum Role { OP, WRITING_OP, LAYER_CALL };

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *function, *in_python, *current, *dict;
  int role;
} Wrapper;

static PyObject* call_wrapper(PyObject* object, PyObject* const* args, size_t count, PyObject* keywords) {
  Wrapper* self = (Wrapper*)object;
  PyObject* observer = PyObject_GetAttr(self->current, name.observer);
  if (!observer) return NULL;
  PyObject* handler = PyObject_GetAttr(observer, self->role == LAYER_CALL ? name.on_layer : name.on_op);
  if (handler == Py_None && self->role == WRITING_OP) Py_SETREF(handler, PyObject_GetAttr(observer, name.before_write));
  Py_DECREF(observer);
  if (!handler) return NULL;

  int declined = 1;
  PyObject* result = NULL;
  if (Py_TYPE(handler) == &LayerHandlerType) {
    result = handle_layer(handler, self->function, args, count, keywords, &declined);
  }
  if (declined) result = PyObject_Vectorcall(handler == Py_None ? self->function : self->in_python, args, count, keywords);
  Py_DECREF(handler);
  return result;
}

static PyObject* new_wrapper(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  PyObject *function, *in_python, *current;
  int role;
  if (!PyArg_ParseTuple(args, "OOOi", &function, &in_python, &current, &role)) return NULL;
  Wrapper* self = (Wrapper*)type->tp_alloc(type, 0);
  if (!self) return NULL;
  Py_INCREF(self->function = function);
  Py_INCREF(self->in_python = in_python);
  Py_INCREF(self->current = current);
  self->role = role;
  self->vectorcall = call_wrapper;
  return (PyObject*)self;
}

// On a class it binds, as the Python function does.
static PyObject* bind(PyObject* self, PyObject* instance, PyObject* type) {
  if (instance && instance != Py_None) return PyMethod_New(self, instance);
  Py_INCREF(self);
  return self;
}

// Its name, signature and docstring are those of the Python function.
static PyObject* get_attribute(PyObject* self, PyObject* attribute) {
  PyObject* found = PyObject_GenericGetAttr(self, attribute);
  if (found || !PyErr_ExceptionMatches(PyExc_AttributeError)) return found;
  PyErr_Clear();
  return PyObject_GetAttr(((Wrapper*)self)->in_python, attribute);
}

static int traverse(Wrapper* self, visitproc visit, void* arg) {
  Py_VISIT(self->function);
  Py_VISIT(self->in_python);
  Py_VISIT(self->current);
  Py_VISIT(self->dict);
  return 0;
}

static void dealloc(Wrapper* self) {
  PyObject_GC_UnTrack(self);
  Py_XDECREF(self->function);
  Py_XDECREF(self->in_python);
  Py_XDECREF(self->current);
  Py_XDECREF(self->dict);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject WrapperType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "nanwatch.native.Wrapper",
    .tp_basicsize = sizeof(Wrapper),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = new_wrapper,
    .tp_dealloc = (destructor)dealloc,
    .tp_traverse = (traverseproc)traverse,
    .tp_vectorcall_offset = offsetof(Wrapper, vectorcall),
    .tp_dictoffset = offsetof(Wrapper, dict),
    .tp_descr_get = bind,
    .tp_getattro = get_attribute,
};
