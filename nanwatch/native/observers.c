// Defines the twins of `observing` in framework/observers.py, and of the wrappers in framework/ops.py and intercept.py.
#include "native.h"

// What a wrapper stands for. native/__init__.py has the same numbers.
enum WrapperKind {
  OP,
  WRITING_OP,
  LAYER_CALL,
};

// Caches the observer that one thread has on top of its stack. The stack keeps it alive. To ask the thread-local object
// each time would double the cost of a wrapper.
static struct {
  uint64_t thread;
  PyObject* observer;  // NULL if it is not known
} top;

static uint64_t this_thread(void) {
  return PyThreadState_Get()->id;
}

// Implements the context manager observing(observer, is_replay=False).
typedef struct {
  PyObject_HEAD
  PyObject* observer;
  int is_replay;

  // These are set when the block is entered.
  PyObject* thread_dict;  // the thread's `current.__dict__`
  PyObject* earlier;      // the observer that was in it; NULL if the stack was empty
  uint64_t thread;
  int begins_replay;
} Observing;

static PyObject* new_observing(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  static char* names[] = {"observer", "is_replay", NULL};
  PyObject* observer = NULL;
  int is_replay = 0;
  if (!keywords && PyTuple_GET_SIZE(args) == 1) {  // the usual call needs no parsing
    observer = PyTuple_GET_ITEM(args, 0);
  } else if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|p", names, &observer, &is_replay)) {
    return NULL;
  }

  Observing* self = (Observing*)type->tp_alloc(type, 0);
  if (!self) {
    return NULL;
  }
  self->observer = new_reference(observer);
  self->is_replay = is_replay;
  return (PyObject*)self;
}

static PyObject* enter_block(Observing* self, PyObject* unused) {
  if (put(&self->thread_dict, PyObject_GetAttr(shared.current, name.__dict__)) < 0) {
    return NULL;
  }
  PyObject* thread_dict = self->thread_dict;
  PyObject* earlier = PyDict_GetItem(thread_dict, name.observer);
  Py_XINCREF(earlier);
  Py_XSETREF(self->earlier, earlier);

  self->begins_replay = self->is_replay && !PyDict_GetItem(thread_dict, name.is_replay);
  if (self->begins_replay && PyDict_SetItem(thread_dict, name.is_replay, Py_True) < 0) {
    return NULL;
  }
  if (PyDict_SetItem(thread_dict, name.observer, self->observer) < 0) {
    return NULL;
  }
  self->thread = this_thread();
  top.thread = self->thread;
  top.observer = self->observer;
  Py_RETURN_NONE;
}

static int delete_if_present(PyObject* dict, PyObject* key) {
  if (!PyDict_GetItem(dict, key)) {
    return 0;
  }
  return PyDict_DelItem(dict, key);
}

static PyObject* leave_block(Observing* self, PyObject* const* args, Py_ssize_t count) {
  PyObject* thread_dict = self->thread_dict;
  if (!thread_dict) {
    return PyErr_Format(PyExc_RuntimeError, "the block was not entered");
  }
  top.observer = NULL;
  if (self->begins_replay && delete_if_present(thread_dict, name.is_replay) < 0) {
    return NULL;
  }
  if (!self->earlier) {
    return none_unless_failed(delete_if_present(thread_dict, name.observer));
  }
  if (PyDict_SetItem(thread_dict, name.observer, self->earlier) < 0) {
    return NULL;
  }
  top.thread = self->thread;
  top.observer = self->earlier;
  Py_RETURN_NONE;
}

static void free_observing(Observing* self) {
  Py_XDECREF(self->observer);
  Py_XDECREF(self->thread_dict);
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

// Implements Wrapper(function, in_python, kind, spec), which stands for one of Paddle's ops or for `Layer.__call__`.
//
// If the observer has no handler for it, it calls `function`. If there is one, it deals with the ordinary cases itself.
// It leaves the others to `in_python`: an op that writes or has keywords, and any layer that `handle_layer` declines.
typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject* function;   // Paddle's own
  PyObject* in_python;  // the Python wrapper
  PyObject* spec;
  PyObject* dict;
  int kind;
} Wrapper;

// Returns a new reference to the observer of this thread.
static PyObject* current_observer(void) {
  if (top.observer && top.thread == this_thread()) {
    return new_reference(top.observer);
  }
  return PyObject_GetAttr(shared.current, name.observer);
}

// Returns a new reference to the current handler for this kind of wrapper, which may be None.
static PyObject* handler_for(int kind) {
  PyObject* observer = current_observer();
  if (!observer) {
    return NULL;
  }
  if (!IS(observer, Observer)) {
    PyErr_Format(PyExc_TypeError, "%R is no observer", observer);
    Py_DECREF(observer);
    return NULL;
  }

  PyObject* handler;
  if (kind == LAYER_CALL) {
    handler = FIELD(observer, Observer, on_layer);
  } else {
    handler = FIELD(observer, Observer, on_op);
  }
  if (handler == Py_None && kind == WRITING_OP) {
    handler = FIELD(observer, Observer, before_write);
  }
  Py_INCREF(handler);
  Py_DECREF(observer);
  return handler;
}

// Calls handler(spec, args, {}).
static PyObject* call_op_handler(PyObject* handler, PyObject* spec, PyObject* const* args, Py_ssize_t count) {
  PyObject* positional = PyTuple_New(count);
  PyObject* named = PyDict_New();
  PyObject* result = NULL;
  if (positional && named) {
    for (Py_ssize_t index = 0; index < count; ++index) {
      PyTuple_SET_ITEM(positional, index, new_reference(args[index]));
    }
    PyObject* handler_args[] = {spec, positional, named};
    result = PyObject_Vectorcall(handler, handler_args, 3, NULL);
  }
  Py_XDECREF(positional);
  Py_XDECREF(named);
  return result;
}

// Returns whether an op is given a tensor to fill, as `out=`.
static int has_out(PyObject* const* args, size_t count, PyObject* keywords) {
  if (!keywords) {
    return 0;
  }
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(keywords); ++index) {
    if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, index), "out") == 0) {
      return args[PyVectorcall_NARGS(count) + index] != Py_None;
    }
  }
  return 0;
}

// Makes the call in the way that the handler needs.
static PyObject* call_through(Wrapper* self, PyObject* handler, PyObject* const* args, size_t count,
                              PyObject* keywords) {
  if (handler == Py_None) {
    return PyObject_Vectorcall(self->function, args, count, keywords);
  }
  if (self->kind == OP && !keywords) {
    return call_op_handler(handler, self->spec, args, PyVectorcall_NARGS(count));
  }
  if (PyMethod_Check(handler) && PyMethod_GET_FUNCTION(handler) == shared.on_layer) {
    PyObject* result = handle_layer(PyMethod_GET_SELF(handler), self->function, args, count, keywords);
    if (result || PyErr_Occurred()) {
      return result;
    }
  }
  return PyObject_Vectorcall(self->in_python, args, count, keywords);
}

static PyObject* call_wrapper(PyObject* object, PyObject* const* args, size_t count, PyObject* keywords) {
  Wrapper* self = (Wrapper*)object;
  int kind = self->kind;
  if (kind == OP && has_out(args, count, keywords)) {
    kind = WRITING_OP;
  }
  PyObject* handler = handler_for(kind);
  if (!handler) {
    return NULL;
  }
  PyObject* result = call_through(self, handler, args, count, keywords);
  Py_DECREF(handler);
  return result;
}

static PyObject* new_wrapper(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  PyObject* function;
  PyObject* in_python;
  int kind;
  PyObject* spec;
  if (!PyArg_ParseTuple(args, "OOiO", &function, &in_python, &kind, &spec)) {
    return NULL;
  }

  Wrapper* self = (Wrapper*)type->tp_alloc(type, 0);
  if (!self) {
    return NULL;
  }
  self->function = new_reference(function);
  self->in_python = new_reference(in_python);
  self->spec = new_reference(spec);
  self->kind = kind;
  self->vectorcall = call_wrapper;
  return (PyObject*)self;
}

// Makes the wrapper a bound method when it is read from an instance, as a Python function would be.
static PyObject* bind(PyObject* self, PyObject* instance, PyObject* type) {
  if (instance && instance != Py_None) {
    return PyMethod_New(self, instance);
  }
  return new_reference(self);
}

// Takes the attributes that the wrapper lacks, such as its name and signature, from the Python wrapper.
static PyObject* get_attribute(PyObject* self, PyObject* attribute) {
  PyObject* found = PyObject_GenericGetAttr(self, attribute);
  if (found || !PyErr_ExceptionMatches(PyExc_AttributeError)) {
    return found;
  }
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

static PyMemberDef wrapper_members[] = {
    {"in_python", T_OBJECT_EX, offsetof(Wrapper, in_python), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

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
    .tp_members = wrapper_members,
};
