// LayerHandler(outputs, known, tensor_type, layer_word, deep): the twin of OutputScans.on_layer in capture/outputs.py.
// It works on that object's own attributes, and declines a call that is at all unusual.
#include "native.h"

typedef struct {
  PyObject_HEAD
  PyObject *outputs, *known, *tensor_type, *layer_word;
  Py_ssize_t deep;
} LayerHandler;

static int set_number(PyObject* owner, PyObject* attribute, Py_ssize_t number) {
  PyObject* value = PyLong_FromSsize_t(number);
  int status = value ? PyObject_SetAttr(owner, attribute, value) : -1;
  Py_XDECREF(value);
  return status;
}

// Whether calling `owner.attribute`, a weak reference, gives `expected`; -1 on an error.
static int refers_to(PyObject* owner, PyObject* attribute, PyObject* expected) {
  PyObject* target = call_method(owner, attribute);
  if (!target) return -1;
  int is_same = target == expected;
  Py_DECREF(target);
  return is_same;
}

// The layer's LayerInfo, if it belongs to the model that is running; else NULL, with or without an error.
static PyObject* running_info(LayerHandler* self, PyObject* layer, PyObject** now) {
  PyObject* key = PyLong_FromVoidPtr(layer);
  PyObject* info = key ? PyDict_GetItemWithError(self->known, key) : NULL;
  Py_XDECREF(key);
  if (!info) return NULL;
  Py_INCREF(info);
  PyObject* inventory = refers_to(info, name.ref, layer) == 1 ? PyObject_GetAttr(info, name.inventory) : NULL;
  PyObject* running = inventory ? PyObject_GetAttr(self->outputs, name._inventory) : NULL;
  *now = running && running == inventory ? PyObject_GetAttr(inventory, name.now) : NULL;
  Py_XDECREF(inventory);
  Py_XDECREF(running);
  if (!*now) Py_CLEAR(info);
  return info;
}

static int add_to_scanner(LayerHandler* self, PyObject* scanner, PyObject* info, PyObject* tensor) {
  int is_guarded = truth_of(PyObject_GetAttr(info, name.is_guarded));
  PyObject* gives_floats = is_guarded < 0 ? NULL : PyObject_GetAttr(info, name.gives_floats);
  PyObject* add = gives_floats ? PyObject_GetAttr(scanner, is_guarded ? name.add_behind : name.add) : NULL;
  PyObject* args[] = {tensor, gives_floats};
  int status = add ? truth_of(PyObject_Vectorcall(add, args, 2, NULL)) : -1;
  Py_XDECREF(gives_floats);
  Py_XDECREF(add);
  PyObject* layers = status < 0 ? NULL : PyObject_GetAttr(self->outputs, name.layers);
  status = layers ? PyList_Append(layers, info) : -1;
  Py_XDECREF(layers);
  return status;
}

static int scan_tensor(LayerHandler* self, PyObject* scanner, PyObject* info, PyObject* tensor) {
  int is_scanned = truth_of(PyObject_GetAttr(info, name.is_scanned));
  if (is_scanned < 0) return -1;
  if (is_scanned && scanner == Py_None) return truth_of(PyObject_CallMethodObjArgs(self->outputs, name._scan, info, tensor, NULL));
  PyObject* ref = PyWeakref_NewRef(tensor, NULL);
  int status = ref ? PyObject_SetAttr(self->outputs, name._last_output, ref) : -1;
  Py_XDECREF(ref);
  if (status < 0 || PyObject_SetAttr(self->outputs, name._is_last_scanned, is_scanned ? Py_True : Py_False) < 0) return -1;
  return is_scanned ? add_to_scanner(self, scanner, info, tensor) : 0;
}

static int scan_result(LayerHandler* self, PyObject* info, PyObject* result) {
  int is_last = refers_to(self->outputs, name._last_output, result);
  if (is_last) return is_last < 0 ? -1 : 0;
  if ((PyObject*)Py_TYPE(result) != self->tensor_type) {
    return truth_of(PyObject_CallMethodObjArgs(self->outputs, name._scan, info, result, NULL));
  }
  PyObject* scanner = PyObject_GetAttr(self->outputs, name.scanner);
  int status = scanner ? scan_tensor(self, scanner, info, result) : -1;
  Py_XDECREF(scanner);
  return status;
}

// A failure of the scan is nanwatch's own, and goes to OutputScans._fail.
static int report_failure(LayerHandler* self) {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);
  int status = truth_of(PyObject_CallMethodObjArgs(self->outputs, name._fail, error, NULL));
  Py_XDECREF(type);
  Py_XDECREF(error);
  Py_XDECREF(traceback);
  return status;
}

static int enter_layer(LayerHandler* self, PyObject* info, PyObject* now, Py_ssize_t depth, PyObject* first_input) {
  int may_guard = truth_of(PyObject_GetAttr(info, name.may_guard));
  if (may_guard > 0 && first_input) {
    may_guard = truth_of(PyObject_CallMethodObjArgs(self->outputs, name._note_guard, info, first_input, NULL));
  }
  PyObject* column = may_guard < 0 ? NULL : PyObject_GetAttr(info, name.column);
  int status = column ? PyObject_SetItem(now, self->layer_word, column) : -1;
  Py_XDECREF(column);
  return status < 0 ? -1 : set_number(self->outputs, name._depth, depth + 1);
}

PyObject* handle_layer(PyObject* handler, PyObject* call, PyObject* const* args, size_t count, PyObject* keywords,
                       int* declined) {
  LayerHandler* self = (LayerHandler*)handler;
  const Py_ssize_t given = PyVectorcall_NARGS(count), depth = number_of(PyObject_GetAttr(self->outputs, name._depth));
  PyObject* now = NULL;
  PyObject* info = given && depth > 0 && depth != self->deep ? running_info(self, args[0], &now) : NULL;
  *declined = !info && !PyErr_Occurred();
  if (!info) return NULL;

  PyObject *outer = PyObject_GetItem(now, self->layer_word), *result = NULL;
  if (outer && enter_layer(self, info, now, depth, given > 1 ? args[1] : NULL) == 0) {
    result = PyObject_Vectorcall(call, args, count, keywords);
  }
  if (result && (PyObject_SetItem(now, self->layer_word, outer) < 0 || set_number(self->outputs, name._depth, depth) < 0)) {
    Py_CLEAR(result);
  }
  if (result && scan_result(self, info, result) < 0 && report_failure(self) < 0) Py_CLEAR(result);
  Py_XDECREF(outer);
  Py_DECREF(now);
  Py_DECREF(info);
  return result;
}

// Called as a handler, from Python, it is the Python method.
static PyObject* call_in_python(LayerHandler* self, PyObject* args, PyObject* keywords) {
  PyObject* method = PyObject_GetAttr(self->outputs, name.on_layer);
  PyObject* result = method ? PyObject_Call(method, args, keywords) : NULL;
  Py_XDECREF(method);
  return result;
}

static PyObject* new_handler(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  PyObject *outputs, *known, *tensor_type, *layer_word;
  Py_ssize_t deep;
  if (!PyArg_ParseTuple(args, "OO!OOn", &outputs, &PyDict_Type, &known, &tensor_type, &layer_word, &deep)) return NULL;
  LayerHandler* self = (LayerHandler*)type->tp_alloc(type, 0);
  if (!self) return NULL;
  Py_INCREF(self->outputs = outputs);
  Py_INCREF(self->known = known);
  Py_INCREF(self->tensor_type = tensor_type);
  Py_INCREF(self->layer_word = layer_word);
  self->deep = deep;
  return (PyObject*)self;
}

static int traverse(LayerHandler* self, visitproc visit, void* arg) {
  Py_VISIT(self->outputs);
  Py_VISIT(self->known);
  Py_VISIT(self->tensor_type);
  return 0;
}

static void dealloc(LayerHandler* self) {
  PyObject_GC_UnTrack(self);
  Py_XDECREF(self->outputs);
  Py_XDECREF(self->known);
  Py_XDECREF(self->tensor_type);
  Py_XDECREF(self->layer_word);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject LayerHandlerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "nanwatch.native.LayerHandler",
    .tp_basicsize = sizeof(LayerHandler),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = new_handler,
    .tp_dealloc = (destructor)dealloc,
    .tp_traverse = (traverseproc)traverse,
    .tp_call = (ternaryfunc)call_in_python,
};
