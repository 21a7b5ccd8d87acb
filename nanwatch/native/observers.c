// The twins of `observing` in framework/observers.py, and of the wrappers in ops.py and intercept.py beside it.
#include "native.h"

enum Role { OP, WRITING_OP, LAYER_CALL };

// What one thread has on top of its stack, which keeps it alive. To ask the thread-local costs as much again as the
// rest of a wrapper.
static struct {
  uint64_t thread;
  PyObject* observer;  // NULL if it is not known
} top;

static uint64_t this_thread(void) { return PyThreadState_Get()->id; }

// observing(observer, is_replay=False)
typedef struct {
  PyObject_HEAD
  PyObject* observer;
  PyObject *own, *earlier;  // the thread's `current.__dict__`, and the observer in it, which is NULL on an empty stack
  uint64_t thread;
  int is_replay, begins_replay;
} Observing;

static PyObject* new_observing(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  static char* names[] = {"observer", "is_replay", NULL};
  PyObject* observer = !keywords && PyTuple_GET_SIZE(args) == 1 ? PyTuple_GET_ITEM(args, 0) : NULL;
  int is_replay = 0;
  if (!observer && !PyArg_ParseTupleAndKeywords(args, keywords, "O|p", names, &observer, &is_replay)) return NULL;
  Observing* self = (Observing*)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->observer = new_reference(observer);
  self->is_replay = is_replay;
  return (PyObject*)self;
}

static PyObject* enter_block(Observing* self, PyObject* unused) {
  if (put(&self->own, PyObject_GetAttr(shared.current, name.__dict__)) < 0) return NULL;
  PyObject *own = self->own, *earlier = PyDict_GetItem(own, name.observer);
  Py_XINCREF(earlier);
  Py_XSETREF(self->earlier, earlier);
  self->begins_replay = self->is_replay && !PyDict_GetItem(own, name.is_replay);
  if (self->begins_replay && PyDict_SetItem(own, name.is_replay, Py_True) < 0) return NULL;
  if (PyDict_SetItem(own, name.observer, self->observer) < 0) return NULL;
  top.thread = self->thread = this_thread();
  top.observer = self->observer;
  Py_RETURN_NONE;
}

static int forget(PyObject* dict, PyObject* key) { return PyDict_GetItem(dict, key) ? PyDict_DelItem(dict, key) : 0; }

static PyObject* leave_block(Observing* self, PyObject* const* args, Py_ssize_t count) {
  PyObject* own = self->own;
  if (!own) return PyErr_Format(PyExc_RuntimeError, "the block was not entered");
  top.observer = NULL;
  if (self->begins_replay && forget(own, name.is_replay) < 0) return NULL;
  if (!self->earlier) return none_unless_failed(forget(own, name.observer));
  if (PyDict_SetItem(own, name.observer, self->earlier) < 0) return NULL;
  top.thread = self->thread;
  top.observer = self->earlier;
  Py_RETURN_NONE;
}

static void free_observing(Observing* self) {
  Py_XDECREF(self->observer);
  Py_XDECREF(self->own);
  Py_XDECREF(self->earlier);
  Py_TYPE(self)->tp_free(self);
}

static PyMethodDef observing_methods[] = {
    {"__enter__", (PyCFunction)enter_block, METH_NOARGS, NULL},
    {"__exit__", FAST(leave_block), NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject ObservingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "nanwatch.native.observing",
    .tp_basicsize = sizeof(Observing),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = new_observing,
    .tp_dealloc = (destructor)free_observing,
    .tp_methods = observing_methods,
};

// Wrapper(function, in_python, role, spec). While the observer has no handler for it, it calls `function`. It leaves
// to `in_python` an op that writes, and any layer but an ordinary one inside a watched call.
typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *function, *in_python, *spec, *dict;
  int role;
} Wrapper;

static PyObject* handler_for(int role) {
  const int is_known = top.observer && top.thread == this_thread();
  PyObject* observer = is_known ? new_reference(top.observer) : PyObject_GetAttr(shared.current, name.observer);
  if (observer && !IS(observer, Observer)) {
    Py_SETREF(observer, PyErr_Format(PyExc_TypeError, "%R is no observer", observer));
  }
  if (!observer) return NULL;
  PyObject* handler = role == LAYER_CALL ? FIELD(observer, Observer, on_layer) : FIELD(observer, Observer, on_op);
  if (handler == Py_None && role == WRITING_OP) handler = FIELD(observer, Observer, before_write);
  Py_INCREF(handler);
  Py_DECREF(observer);
  return handler;
}

static PyObject* hand_over_op(PyObject* handler, PyObject* spec, PyObject* const* args, Py_ssize_t count) {
  PyObject *positional = PyTuple_New(count), *named = PyDict_New(), *result = NULL;
  if (positional && named) {
    for (Py_ssize_t index = 0; index < count; ++index) PyTuple_SET_ITEM(positional, index, new_reference(args[index]));
    result = PyObject_Vectorcall(handler, (PyObject*[]){spec, positional, named}, 3, NULL);
  }
  Py_XDECREF(positional);
  Py_XDECREF(named);
  return result;
}

// Whether an op is given a tensor to fill, as `out=`.
static int has_out(PyObject* const* args, size_t count, PyObject* keywords) {
  for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); ++index) {
    if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, index), "out") == 0) {
      return args[PyVectorcall_NARGS(count) + index] != Py_None;
    }
  }
  return 0;
}

static PyObject* call_wrapper(PyObject* object, PyObject* const* args, size_t count, PyObject* keywords) {
  Wrapper* self = (Wrapper*)object;
  const int role = self->role == OP && has_out(args, count, keywords) ? WRITING_OP : self->role;
  PyObject *handler = handler_for(role), *result = NULL;
  if (!handler) return NULL;
  if (handler == Py_None) {
    result = PyObject_Vectorcall(self->function, args, count, keywords);
  } else if (self->role == OP && !keywords) {
    result = hand_over_op(handler, self->spec, args, PyVectorcall_NARGS(count));
  } else {
    if (PyMethod_Check(handler) && PyMethod_GET_FUNCTION(handler) == shared.on_layer) {
      result = handle_layer(PyMethod_GET_SELF(handler), self->function, args, count, keywords);
    }
    if (!result && !PyErr_Occurred()) result = PyObject_Vectorcall(self->in_python, args, count, keywords);
  }
  Py_DECREF(handler);
  return result;
}

static PyObject* new_wrapper(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  PyObject *function, *in_python, *spec;
  int role;
  if (!PyArg_ParseTuple(args, "OOiO", &function, &in_python, &role, &spec)) return NULL;
  Wrapper* self = (Wrapper*)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->function = new_reference(function);
  self->in_python = new_reference(in_python);
  self->spec = new_reference(spec);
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

static int visit_wrapper(Wrapper* self, visitproc visit, void* arg) {
  Py_VISIT(self->function);
  Py_VISIT(self->in_python);
  Py_VISIT(self->spec);
  Py_VISIT(self->dict);
  return 0;
}

static void free_wrapper(Wrapper* self) {
  PyObject_GC_UnTrack(self);
  Py_XDECREF(self->function);
  Py_XDECREF(self->in_python);
  Py_XDECREF(self->spec);
  Py_XDECREF(self->dict);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject WrapperType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "nanwatch.native.Wrapper",
    .tp_basicsize = sizeof(Wrapper),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = new_wrapper,
    .tp_dealloc = (destructor)free_wrapper,
    .tp_traverse = (traverseproc)visit_wrapper,
    .tp_vectorcall_offset = offsetof(Wrapper, vectorcall),
    .tp_dictoffset = offsetof(Wrapper, dict),
    .tp_descr_get = bind,
    .tp_getattro = get_attribute,
};
