// Defines the twins of Tape.begin, Tape.finish and Tape.source_of in capture/tape.py.
#include "native.h"

// These mirror capture/tape.py, and the last one core/trees.py.
enum {
  SMALL_BYTES = 64 << 10,
  MAX_ENTRIES = 4096,
  MAX_CALLS = 32,
  MAX_BYTES = 128 << 20,
  MAX_DEPTH = 12,
};

static PyObject* new_bool(int value) {
  return new_reference(value ? Py_True : Py_False);
}

// Adds to the Python int in a field. A negative amount stands for an error, which is passed on.
static int add_to(PyObject** counter, Py_ssize_t amount) {
  if (amount <= 0) {
    return (int)amount;
  }
  return put(counter, PyLong_FromSsize_t(PyLong_AsSsize_t(*counter) + amount));
}

// Returns a new ExternalTensor, and counts the tensor's bytes unless it is a weight.
static PyObject* new_external(PyObject* tape, PyObject* tensor) {
  const int is_weight = truth_of(get_property(shared.persistable, tensor));
  if (is_weight < 0) {
    return NULL;
  }
  if (!is_weight && add_to(&FIELD(tape, Tape, _bytes), size_of(tensor)) < 0) {
    return NULL;
  }

  PyObject* external = PyType_GenericAlloc((PyTypeObject*)shared.ExternalTensor, 0);
  if (!external) {
    return NULL;
  }
  FIELD(external, ExternalTensor, tensor) = new_reference(tensor);
  FIELD(external, ExternalTensor, content) = new_reference(Py_None);
  if (put(&FIELD(external, ExternalTensor, version), number_unless_failed(version_of(tensor))) < 0) {
    Py_CLEAR(external);
  }
  return external;
}

// Returns whether `taped` still stands for the tensor, as Tape.taped_tensor_of decides.
static int is_current(PyObject* taped, PyObject* tensor) {
  const Py_ssize_t version = version_of(tensor);
  if (version < 0) {
    return -1;
  }
  if (version == PyLong_AsSsize_t(FIELD(taped, TapedTensor, version))) {
    return 1;
  }
  const int has_memory = truth_of(call_with(shared.has_memory, tensor));
  if (has_memory < 0) {
    return -1;
  }
  return !has_memory;
}

// Implements Tape._keep_value.
static int keep_value(PyObject* tape, PyObject* taped, PyObject* tensor, int even_if_large) {
  const Py_ssize_t size = size_of(tensor);
  if (size <= 0) {
    return (int)size;
  }
  const int may_be_large = even_if_large && FIELD(taped, TapedTensor, is_differentiable) != Py_True;
  if (size > SMALL_BYTES && !may_be_large) {
    return 0;
  }
  if (put(&FIELD(taped, TapedTensor, value), call_with(shared.detach, tensor)) < 0) {
    return -1;
  }
  return add_to(&FIELD(tape, Tape, _bytes), size);
}

// Returns `taped` if it still stands for the tensor, and else a new ExternalTensor.
static PyObject* taped_or_external(PyObject* tape, PyObject* taped, PyObject* tensor) {
  const int status = is_current(taped, tensor);
  if (status < 0) {
    return NULL;
  }
  if (status == 0) {
    return new_external(tape, tensor);
  }
  if (FIELD(taped, TapedTensor, value) == Py_None) {
    PyObject* entry = FIELD(taped, TapedTensor, entry);
    if (keep_value(tape, taped, tensor, FIELD(entry, Entry, is_call) == Py_True) < 0) {
      return NULL;
    }
  }
  return new_reference(taped);
}

// Implements Tape.source_of(tensor).
static PyObject* source_of(PyObject* tape, PyObject* tensor) {
  PyObject* taped = get_by_id(FIELD(tape, Tape, _taped), tensor);
  if (!taped && PyErr_Occurred()) {
    return NULL;
  }
  if (!taped || FIELD(taped, TapedTensor, state_name) != Py_None) {
    return new_external(tape, tensor);
  }
  Py_INCREF(taped);
  PyObject* source = taped_or_external(tape, taped, tensor);
  Py_DECREF(taped);
  return source;
}

static PyObject* with_sources(PyObject* tape, PyObject* entry, PyObject* node, int depth);

static PyObject* sequence_with_sources(PyObject* tape, PyObject* entry, PyObject* sequence, int depth) {
  PyObject* copy = PySequence_List(sequence);
  if (!copy) {
    return NULL;
  }
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(copy); ++index) {
    PyObject* replaced = with_sources(tape, entry, PyList_GET_ITEM(copy, index), depth - 1);
    if (!replaced || PyList_SetItem(copy, index, replaced) < 0) {
      Py_DECREF(copy);
      return NULL;
    }
  }
  if (PyTuple_CheckExact(sequence)) {
    Py_SETREF(copy, PyList_AsTuple(copy));
  }
  return copy;
}

static PyObject* dict_with_sources(PyObject* tape, PyObject* entry, PyObject* dict, int depth) {
  PyObject* copy = PyDict_Copy(dict);
  if (!copy) {
    return NULL;
  }
  Py_ssize_t position = 0;
  PyObject* key;
  PyObject* value;
  while (PyDict_Next(copy, &position, &key, &value)) {
    PyObject* replaced = with_sources(tape, entry, value, depth - 1);
    const int has_failed = !replaced || PyDict_SetItem(copy, key, replaced) < 0;
    Py_XDECREF(replaced);
    if (has_failed) {
      Py_DECREF(copy);
      return NULL;
    }
  }
  return copy;
}

// Implements Tape._with_sources for tensors and plain values in plain containers, and calls it for anything else.
static PyObject* with_sources(PyObject* tape, PyObject* entry, PyObject* node, int depth) {
  if (depth && (PyTuple_CheckExact(node) || PyList_CheckExact(node))) {
    return sequence_with_sources(tape, entry, node, depth);
  }
  if (depth && PyDict_CheckExact(node)) {
    return dict_with_sources(tape, entry, node, depth);
  }
  if (PyObject_TypeCheck(node, (PyTypeObject*)shared.Tensor)) {
    PyObject* source = source_of(tape, node);
    if (source && PyList_Append(FIELD(entry, Entry, sources), source) < 0) {
      Py_CLEAR(source);
    }
    return source;
  }
  const int is_immutable = PySet_Contains(shared.immutable_types, (PyObject*)Py_TYPE(node));
  if (is_immutable < 0) {
    return NULL;
  }
  if (is_immutable) {
    return new_reference(node);
  }

  PyObject* depth_object = PyLong_FromLong(depth);
  if (!depth_object) {
    return NULL;
  }
  PyObject* replaced = PyObject_CallMethodObjArgs(tape, name._with_sources, entry, node, depth_object, NULL);
  Py_DECREF(depth_object);
  return replaced;
}

// Returns a copy of `blank_entry`, which has all the defaults that Entry.__init__ gives.
static PyObject* new_entry(void) {
  PyTypeObject* class = (PyTypeObject*)shared.Entry;
  PyObject* entry = PyType_GenericAlloc(class, 0);
  if (!entry) {
    return NULL;
  }
  for (PyMemberDef* member = class->tp_members; member->name; ++member) {
    PyObject* value = *(PyObject**)((char*)shared.blank_entry + member->offset);
    *(PyObject**)((char*)entry + member->offset) = new_reference(value);
  }
  return entry;
}

static int sweep_if_full(PyObject* tape) {
  const int is_full = PyList_GET_SIZE(FIELD(tape, Tape, _constants)) > MAX_ENTRIES ||
                      PyLong_AsSsize_t(FIELD(tape, Tape, _calls)) > MAX_CALLS / 2 ||
                      PyLong_AsSsize_t(FIELD(tape, Tape, _bytes)) > MAX_BYTES;
  if (!is_full) {
    return 0;
  }
  return truth_of(call_method(tape, name._sweep));
}

// Fills in the entry's sources and arguments.
static int set_arguments(PyObject* tape, PyObject* entry, PyObject* args, PyObject* kwargs) {
  if (put(&FIELD(entry, Entry, sources), PyList_New(0)) < 0) {
    return -1;
  }
  PyObject* taped_args = with_sources(tape, entry, args, MAX_DEPTH);
  if (!taped_args) {
    return -1;
  }
  PyObject* taped_kwargs = with_sources(tape, entry, kwargs, MAX_DEPTH);
  return put(&FIELD(entry, Entry, arguments), pair_of(taped_args, taped_kwargs));
}

// The positions of the arguments of Tape.begin.
enum {
  SPEC,
  ARGS,
  KWARGS,
  SITE,
  API_CALL,
  EXECUTION_STATE,
  BEGIN_ARGUMENTS,
};

// Implements Tape.begin.
static PyObject* begin(PyObject* tape, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, BEGIN_ARGUMENTS, BEGIN_ARGUMENTS) || sweep_if_full(tape) < 0) {
    return NULL;
  }
  int is_call = 1;
  if (args[SPEC] != Py_None) {
    is_call = truth_of(PyObject_GetAttr(args[SPEC], name.is_composite));
  }
  if (is_call < 0) {
    return NULL;
  }

  PyObject* entry = new_entry();
  if (!entry) {
    return NULL;
  }
  put(&FIELD(entry, Entry, spec), new_reference(args[SPEC]));
  put(&FIELD(entry, Entry, site), new_reference(args[SITE]));
  put(&FIELD(entry, Entry, api_call), new_reference(args[API_CALL]));
  put(&FIELD(entry, Entry, execution_state), new_reference(args[EXECUTION_STATE]));
  put(&FIELD(entry, Entry, is_call), new_bool(is_call));
  put(&FIELD(entry, Entry, generation), new_reference(FIELD(tape, Tape, _generation)));
  if (put(&FIELD(entry, Entry, time), PyIter_Next(shared.clock)) < 0 ||
      put(&FIELD(entry, Entry, stack), find_user_stack(NULL)) < 0 ||
      set_arguments(tape, entry, args[ARGS], args[KWARGS]) < 0) {
    Py_CLEAR(entry);
  }
  return entry;
}

// Implements new_taped_tensor. When the tensor is freed, `key` is removed from the tape.
static PyObject* new_taped(PyObject* tape, PyObject* key, PyObject* tensor, PyObject* entry, Py_ssize_t index,
                           int is_differentiable) {
  PyObject* on_freed = PyObject_CallFunctionObjArgs(shared.partial, FIELD(tape, Tape, _pop_taped), key, NULL);
  if (!on_freed) {
    return NULL;
  }
  PyObject* taped = PyObject_CallFunctionObjArgs(shared.TapedTensor, tensor, on_freed, NULL);
  Py_DECREF(on_freed);
  if (!taped) {
    return NULL;
  }

  FIELD(taped, TapedTensor, entry) = new_reference(entry);
  FIELD(taped, TapedTensor, value) = new_reference(Py_None);
  FIELD(taped, TapedTensor, state_name) = new_reference(Py_None);
  FIELD(taped, TapedTensor, is_differentiable) = new_bool(is_differentiable);
  if (put(&FIELD(taped, TapedTensor, index), PyLong_FromSsize_t(index)) < 0 ||
      put(&FIELD(taped, TapedTensor, version), number_unless_failed(version_of(tensor))) < 0) {
    Py_CLEAR(taped);
  }
  return taped;
}

// Puts one output of the entry on the tape, unless it is a weight.
static int add_output(PyObject* tape, PyObject* entry, PyObject* tensor, Py_ssize_t index) {
  const int is_weight = truth_of(get_property(shared.persistable, tensor));
  if (is_weight < 0) {
    return -1;
  }
  if (is_weight) {
    return 0;
  }
  const int is_constant = truth_of(get_property(shared.stop_gradient, tensor));
  if (is_constant < 0) {
    return -1;
  }

  PyObject* key = PyLong_FromVoidPtr(tensor);
  if (!key) {
    return -1;
  }
  PyObject* taped = new_taped(tape, key, tensor, entry, index, !is_constant);
  const int has_failed = !taped || PyDict_SetItem(FIELD(tape, Tape, _taped), key, taped) < 0;
  Py_DECREF(key);
  Py_XDECREF(taped);
  if (has_failed) {
    return -1;
  }
  if (is_constant) {
    return 0;
  }
  return put(&FIELD(entry, Entry, is_differentiable), new_bool(1));
}

// Implements _holds_a_call.
static int holds_a_call(PyObject* entry) {
  PyObject* sources = FIELD(entry, Entry, sources);
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(sources); ++index) {
    PyObject* source = PyList_GET_ITEM(sources, index);
    if (!IS(source, TapedTensor) || FIELD(source, TapedTensor, is_differentiable) != Py_True) {
      continue;
    }
    PyObject* producer = FIELD(source, TapedTensor, entry);
    if (FIELD(producer, Entry, is_released) != Py_True) {
      return 1;
    }
  }
  return FIELD(entry, Entry, is_call) == Py_True;
}

static int add_to_graph(PyObject* tape, PyObject* entry) {
  PyObject* ref = PyWeakref_NewRef(entry, NULL);
  if (append_new(FIELD(tape, Tape, _graph), ref) < 0) {
    return -1;
  }
  if (PyList_GET_SIZE(FIELD(tape, Tape, _graph)) <= PyLong_AsSsize_t(FIELD(tape, Tape, _prune_at))) {
    return 0;
  }
  return truth_of(call_method(tape, name._prune_graph));
}

static int add_to_constants(PyObject* tape, PyObject* entry) {
  PyObject* ref = PyWeakref_NewRef(entry, NULL);
  if (append_new(FIELD(tape, Tape, _constants), ref) < 0) {
    return -1;
  }
  if (!holds_a_call(entry)) {
    return 0;
  }
  return add_to(&FIELD(tape, Tape, _calls), 1);
}

// Keeps the value of a source that is on the tape and takes no gradient, however large it is.
static int keep_if_constant(PyObject* tape, PyObject* source) {
  if (!IS(source, TapedTensor) || FIELD(source, TapedTensor, value) != Py_None) {
    return 0;
  }
  if (FIELD(source, TapedTensor, is_differentiable) == Py_True) {
    return 0;
  }
  PyObject* tensor = call_method(source, name.real_value);
  if (!tensor) {
    return -1;
  }
  int status = 0;
  if (tensor != Py_None) {
    status = keep_value(tape, source, tensor, 1);
  }
  Py_DECREF(tensor);
  return status;
}

static int keep_constant_sources(PyObject* tape, PyObject* entry) {
  PyObject* sources = new_reference(FIELD(entry, Entry, sources));
  int status = 0;
  for (Py_ssize_t index = 0; status == 0 && index < PyList_GET_SIZE(sources); ++index) {
    status = keep_if_constant(tape, PyList_GET_ITEM(sources, index));
  }
  Py_DECREF(sources);
  return status;
}

// Implements Tape.finish(entry, outputs).
static PyObject* finish(PyObject* tape, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 2, 2)) {
    return NULL;
  }
  PyObject* entry = args[0];
  PyObject* outputs = args[1];
  if (!IS(entry, Entry) || !PyList_Check(outputs)) {
    return PyErr_Format(PyExc_TypeError, "finish takes an entry and a list");
  }

  put(&FIELD(entry, Entry, is_finished), new_bool(1));
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(outputs); ++index) {
    PyObject* tensor = PyList_GET_ITEM(outputs, index);
    if (tensor != Py_None && add_output(tape, entry, tensor, index) < 0) {
      return NULL;
    }
  }

  const int is_differentiable = FIELD(entry, Entry, is_differentiable) == Py_True;
  int status;
  if (is_differentiable) {
    status = add_to_graph(tape, entry);
  } else {
    status = add_to_constants(tape, entry);
  }
  if (status < 0) {
    return NULL;
  }

  const int may_start_a_replay = is_differentiable || FIELD(entry, Entry, is_call) == Py_True;
  if (may_start_a_replay) {
    return none_unless_failed(keep_constant_sources(tape, entry));
  }
  Py_RETURN_NONE;
}

PyMethodDef tape_methods[] = {
    {"begin", FAST(begin), NULL},
    {"finish", FAST(finish), NULL},
    {"source_of", source_of, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
