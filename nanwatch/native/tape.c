// The twins of Tape.begin, finish and source_of in capture/tape.py.
#include "native.h"

// As in capture/tape.py and core/trees.py.
enum { SMALL_BYTES = 64 << 10, MAX_ENTRIES = 4096, MAX_CALLS = 32, MAX_BYTES = 128 << 20, MAX_DEPTH = 12 };

static PyObject* truth(int value) { return new_reference(value ? Py_True : Py_False); }

static int add_to(PyObject** counter, Py_ssize_t amount) {
  return amount > 0 ? put(counter, PyLong_FromSsize_t(PyLong_AsSsize_t(*counter) + amount)) : (int)amount;
}

static PyObject* new_held(PyObject* tape, PyObject* tensor) {
  const int is_weight = truth_of(get_property(shared.persistable, tensor));
  if (is_weight < 0 || (!is_weight && add_to(&FIELD(tape, Tape, _bytes), size_of(tensor)) < 0)) return NULL;
  PyObject* held = PyType_GenericAlloc((PyTypeObject*)shared.ExternalTensor, 0);
  if (!held) return NULL;
  FIELD(held, ExternalTensor, tensor) = new_reference(tensor);
  FIELD(held, ExternalTensor, content) = new_reference(Py_None);
  if (put(&FIELD(held, ExternalTensor, version), number_unless_failed(version_of(tensor))) < 0) Py_CLEAR(held);
  return held;
}

// Whether a tensor is still what its link stands for, as in Tape.taped_tensor_of.
static int is_current(PyObject* link, PyObject* tensor) {
  const Py_ssize_t version = version_of(tensor);
  if (version < 0) return -1;
  if (version == PyLong_AsSsize_t(FIELD(link, TapedTensor, version))) return 1;
  const int has_memory = truth_of(call_with(shared.has_memory, tensor));
  return has_memory < 0 ? -1 : !has_memory;
}

static int keep_value(PyObject* tape, PyObject* link, PyObject* tensor, int even_if_large) {
  const Py_ssize_t size = size_of(tensor);
  if (size <= 0) return (int)size;
  if (size > SMALL_BYTES && !(even_if_large && FIELD(link, TapedTensor, is_differentiable) != Py_True)) return 0;
  if (put(&FIELD(link, TapedTensor, value), call_with(shared.detach, tensor)) < 0) return -1;
  return add_to(&FIELD(tape, Tape, _bytes), size);
}

static PyObject* source_of(PyObject* tape, PyObject* tensor) {
  PyObject* link = get_by_id(FIELD(tape, Tape, _links), tensor);
  if (!link && PyErr_Occurred()) return NULL;
  if (!link || FIELD(link, TapedTensor, state_name) != Py_None) return new_held(tape, tensor);
  Py_INCREF(link);
  int status = is_current(link, tensor);
  if (status > 0 && FIELD(link, TapedTensor, value) == Py_None) {
    if (keep_value(tape, link, tensor, FIELD(FIELD(link, TapedTensor, entry), Entry, is_call) == Py_True) < 0) status = -1;
  }
  if (status > 0) return link;
  Py_DECREF(link);
  return status < 0 ? NULL : new_held(tape, tensor);
}

static PyObject* take(PyObject* tape, PyObject* entry, PyObject* node, int depth);

static PyObject* take_items(PyObject* tape, PyObject* entry, PyObject* node, int depth) {
  PyObject* items = PySequence_List(node);
  for (Py_ssize_t index = 0; items && index < PyList_GET_SIZE(items); ++index) {
    PyObject* taken = take(tape, entry, PyList_GET_ITEM(items, index), depth - 1);
    if (!taken || PyList_SetItem(items, index, taken) < 0) Py_CLEAR(items);
  }
  if (items && PyTuple_CheckExact(node)) Py_SETREF(items, PyList_AsTuple(items));
  return items;
}

static PyObject* take_values(PyObject* tape, PyObject* entry, PyObject* node, int depth) {
  PyObject *values = PyDict_Copy(node), *key, *value;
  for (Py_ssize_t position = 0; values && PyDict_Next(values, &position, &key, &value);) {
    PyObject* taken = take(tape, entry, value, depth - 1);
    if (!taken || PyDict_SetItem(values, key, taken) < 0) Py_CLEAR(values);
    Py_XDECREF(taken);
  }
  return values;
}

// Tape._take, for tensors and plain values in plain containers. Anything else goes to that method.
static PyObject* take(PyObject* tape, PyObject* entry, PyObject* node, int depth) {
  if (depth && (PyTuple_CheckExact(node) || PyList_CheckExact(node))) return take_items(tape, entry, node, depth);
  if (depth && PyDict_CheckExact(node)) return take_values(tape, entry, node, depth);
  if (PyObject_TypeCheck(node, (PyTypeObject*)shared.Tensor)) {
    PyObject* source = source_of(tape, node);
    if (source && PyList_Append(FIELD(entry, Entry, sources), source) < 0) Py_CLEAR(source);
    return source;
  }
  const int is_unchanging = PySet_Contains(shared.unchanging, (PyObject*)Py_TYPE(node));
  if (is_unchanging) return is_unchanging < 0 ? NULL : new_reference(node);
  PyObject* levels = PyLong_FromLong(depth);
  PyObject* taken = levels ? PyObject_CallMethodObjArgs(tape, name._take, entry, node, levels, NULL) : NULL;
  Py_XDECREF(levels);
  return taken;
}

// With all the defaults that Entry.__init__ gives.
static PyObject* blank_entry(void) {
  PyTypeObject* class = (PyTypeObject*)shared.Entry;
  PyObject* entry = PyType_GenericAlloc(class, 0);
  for (PyMemberDef* slot = class->tp_members; entry && slot->name; ++slot) {
    *(PyObject**)((char*)entry + slot->offset) = new_reference(*(PyObject**)((char*)shared.blank_entry + slot->offset));
  }
  return entry;
}

static int sweep_if_full(PyObject* tape) {
  const int is_full = PyList_GET_SIZE(FIELD(tape, Tape, _constants)) > MAX_ENTRIES ||
                      PyLong_AsSsize_t(FIELD(tape, Tape, _calls)) > MAX_CALLS / 2 ||
                      PyLong_AsSsize_t(FIELD(tape, Tape, _bytes)) > MAX_BYTES;
  return is_full ? truth_of(call_method(tape, name._sweep)) : 0;
}

static int take_arguments(PyObject* tape, PyObject* entry, PyObject* args, PyObject* keywords) {
  if (put(&FIELD(entry, Entry, sources), PyList_New(0)) < 0) return -1;
  PyObject* positional = take(tape, entry, args, MAX_DEPTH);
  PyObject* named = positional ? take(tape, entry, keywords, MAX_DEPTH) : NULL;
  return put(&FIELD(entry, Entry, arguments), pair_of(positional, named));
}

// begin(spec, args, kwargs, site, execution_state)
static PyObject* begin(PyObject* tape, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 5, 5) || sweep_if_full(tape) < 0) return NULL;
  const int is_call = args[0] == Py_None ? 1 : truth_of(PyObject_GetAttr(args[0], name.is_composite));
  PyObject* entry = is_call < 0 ? NULL : blank_entry();
  if (!entry) return NULL;
  put(&FIELD(entry, Entry, spec), new_reference(args[0]));
  put(&FIELD(entry, Entry, site), new_reference(args[3]));
  put(&FIELD(entry, Entry, execution_state), new_reference(args[4]));
  put(&FIELD(entry, Entry, is_call), truth(is_call));
  put(&FIELD(entry, Entry, generation), new_reference(FIELD(tape, Tape, _generation)));
  const int has_time = put(&FIELD(entry, Entry, time), PyIter_Next(shared.clock)) == 0;
  if (!has_time || take_arguments(tape, entry, args[1], args[2]) < 0) Py_CLEAR(entry);
  return entry;
}

static int link_output(PyObject* tape, PyObject* entry, PyObject* tensor, Py_ssize_t index) {
  const int is_weight = truth_of(get_property(shared.persistable, tensor));
  if (is_weight) return is_weight < 0 ? -1 : 0;
  const int is_constant = truth_of(get_property(shared.stop_gradient, tensor));
  PyObject* key = is_constant < 0 ? NULL : PyLong_FromVoidPtr(tensor);
  PyObject* expire = key ? PyObject_CallFunctionObjArgs(shared.partial, FIELD(tape, Tape, _forget), key, NULL) : NULL;
  PyObject* link = expire ? PyObject_CallFunctionObjArgs(shared.TapedTensor, tensor, expire, NULL) : NULL;
  Py_XDECREF(expire);
  if (!link) {
    Py_XDECREF(key);
    return -1;
  }
  FIELD(link, TapedTensor, entry) = new_reference(entry);
  FIELD(link, TapedTensor, value) = new_reference(Py_None);
  FIELD(link, TapedTensor, state_name) = new_reference(Py_None);
  FIELD(link, TapedTensor, is_differentiable) = truth(!is_constant);
  const int has_failed = put(&FIELD(link, TapedTensor, index), PyLong_FromSsize_t(index)) < 0 ||
                         put(&FIELD(link, TapedTensor, version), number_unless_failed(version_of(tensor))) < 0 ||
                         PyDict_SetItem(FIELD(tape, Tape, _links), key, link) < 0;
  Py_DECREF(key);
  Py_DECREF(link);
  if (has_failed) return -1;
  return is_constant ? 0 : put(&FIELD(entry, Entry, is_differentiable), truth(1));
}

static int holds_a_call(PyObject* entry) {
  PyObject* sources = FIELD(entry, Entry, sources);
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(sources); ++index) {
    PyObject* source = PyList_GET_ITEM(sources, index);
    if (IS(source, TapedTensor) && FIELD(source, TapedTensor, is_differentiable) == Py_True &&
        FIELD(FIELD(source, TapedTensor, entry), Entry, is_released) != Py_True) {
      return 1;
    }
  }
  return FIELD(entry, Entry, is_call) == Py_True;
}

static int file_entry(PyObject* tape, PyObject* entry) {
  PyObject* ref = PyWeakref_NewRef(entry, NULL);
  if (FIELD(entry, Entry, is_differentiable) != Py_True) {
    if (append_new(FIELD(tape, Tape, _constants), ref) < 0) return -1;
    return add_to(&FIELD(tape, Tape, _calls), holds_a_call(entry));
  }
  if (append_new(FIELD(tape, Tape, _graph), ref) < 0) return -1;
  const int is_long = PyList_GET_SIZE(FIELD(tape, Tape, _graph)) > PyLong_AsSsize_t(FIELD(tape, Tape, _prune_at));
  return is_long ? truth_of(call_method(tape, name._prune_graph)) : 0;
}

static int keep_constant_sources(PyObject* tape, PyObject* entry) {
  PyObject* sources = new_reference(FIELD(entry, Entry, sources));
  int status = 0;
  for (Py_ssize_t index = 0; status == 0 && index < PyList_GET_SIZE(sources); ++index) {
    PyObject* source = PyList_GET_ITEM(sources, index);
    if (!IS(source, TapedTensor) || FIELD(source, TapedTensor, value) != Py_None ||
        FIELD(source, TapedTensor, is_differentiable) == Py_True) {
      continue;
    }
    PyObject* tensor = call_method(source, name.real_value);
    if (tensor != Py_None) status = tensor ? keep_value(tape, source, tensor, 1) : -1;
    Py_XDECREF(tensor);
  }
  Py_DECREF(sources);
  return status;
}

// finish(entry, outputs)
static PyObject* finish(PyObject* tape, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 2, 2)) return NULL;
  PyObject *entry = args[0], *outputs = args[1];
  if (!IS(entry, Entry) || !PyList_Check(outputs)) {
    return PyErr_Format(PyExc_TypeError, "finish takes an entry and a list");
  }
  put(&FIELD(entry, Entry, is_finished), truth(1));
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(outputs); ++index) {
    PyObject* tensor = PyList_GET_ITEM(outputs, index);
    if (tensor != Py_None && link_output(tape, entry, tensor, index) < 0) return NULL;
  }
  if (file_entry(tape, entry) < 0) return NULL;
  const int may_start_a_replay =
      FIELD(entry, Entry, is_differentiable) == Py_True || FIELD(entry, Entry, is_call) == Py_True;
  return none_unless_failed(may_start_a_replay ? keep_constant_sources(tape, entry) : 0);
}

PyMethodDef tape_methods[] = {
    {"begin", FAST(begin), NULL},
    {"finish", FAST(finish), NULL},
    {"source_of", source_of, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
