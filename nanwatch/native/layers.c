// Defines the twin of OutputScans.on_layer in capture/outputs.py, for a known layer of the running model.
//
// In each function, `outputs` is that OutputScans and `info` is the layer's LayerInfo.
#include "native.h"

enum {
  LAYER_WORD = 2,        // as LAYER in storage/journal.py
  MAX_LAYER_DEPTH = 20,  // as in framework/observers.py
};

// Returns whether `ref` refers to the object. It is a weak reference, or a function that stands for a dead one.
static int refers_to(PyObject* ref, PyObject* object) {
  if (!PyWeakref_Check(ref)) {
    return 0;
  }
#if PY_VERSION_HEX < 0x030D0000
  return PyWeakref_GET_OBJECT(ref) == object && object != Py_None;
#else
  PyObject* target = NULL;
  PyWeakref_GetRef(ref, &target);
  Py_XDECREF(target);
  return target == object;
#endif
}

// Implements OutputScans._add.
static int add_output(PyObject* outputs, PyObject* info, PyObject* tensor) {
  PyObject* scanner = FIELD(outputs, OutputScans, _scanner);
  if (!PyObject_TypeCheck(scanner, &QueueType)) {
    return truth_of(PyObject_CallMethodObjArgs(outputs, name._add, info, tensor, NULL));
  }
  const int may_defer = FIELD(info, LayerInfo, is_covered) == Py_True;
  Py_INCREF(scanner);
  const int status = queue_tensor(scanner, tensor, may_defer);
  Py_DECREF(scanner);
  if (status < 0) {
    return -1;
  }
  return PyList_Append(FIELD(outputs, OutputScans, layers), info);
}

static int scan_tensor(PyObject* outputs, PyObject* info, PyObject* tensor) {
  PyObject* is_scanned = FIELD(info, LayerInfo, is_scanned);
  put(&FIELD(outputs, OutputScans, _is_last_scanned), new_reference(is_scanned));
  if (put(&FIELD(outputs, OutputScans, _last_output), PyWeakref_NewRef(tensor, NULL)) < 0) {
    return -1;
  }
  if (is_scanned != Py_True) {
    return 0;
  }
  return add_output(outputs, info, tensor);
}

static int scan_tuple(PyObject* outputs, PyObject* info, PyObject* tuple, Py_ssize_t tensor_count) {
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(tuple); ++index) {
    PyObject* element = PyTuple_GET_ITEM(tuple, index);
    if (element == Py_None) {
      continue;
    }
    if (tensor_count == 1 && refers_to(FIELD(outputs, OutputScans, _last_output), element)) {
      return 0;
    }
    if (add_output(outputs, info, element) < 0) {
      return -1;
    }
  }
  return put(&FIELD(outputs, OutputScans, _is_last_scanned), new_reference(Py_False));
}

// Implements OutputScans._scan for a tensor or a flat tuple, and calls that method for any other result.
static int scan_result(PyObject* outputs, PyObject* info, PyObject* result) {
  if (refers_to(FIELD(outputs, OutputScans, _last_output), result)) {
    return 0;
  }
  if (IS(result, Tensor)) {
    return scan_tensor(outputs, info, result);
  }
  if (FIELD(info, LayerInfo, is_scanned) == Py_True) {
    const Py_ssize_t tensor_count = count_tensors(result);
    if (tensor_count >= 0) {
      return scan_tuple(outputs, info, result, tensor_count);
    }
  }
  return truth_of(PyObject_CallMethodObjArgs(outputs, name._scan, info, result, NULL));
}

// Calls OutputScans._scanner_to_cover, but only if that method may have something to learn or to check.
static PyObject* scanner_to_cover(PyObject* outputs, PyObject* info, PyObject* const* args, size_t count) {
  if (PyVectorcall_NARGS(count) < 2) {
    Py_RETURN_NONE;
  }
  PyObject* input = args[1];  // args[0] is the layer
  PyObject* scanner = FIELD(outputs, OutputScans, _scanner);
  int may_be_deferred;
  if (PyObject_TypeCheck(scanner, &QueueType)) {
    may_be_deferred = is_deferred(scanner, input);
  } else {
    may_be_deferred = scanner != Py_None;
  }
  if (!may_be_deferred && FIELD(info, LayerInfo, may_cover) != Py_True) {
    Py_RETURN_NONE;
  }
  return PyObject_CallMethodObjArgs(outputs, name._scanner_to_cover, info, input, NULL);
}

// Calls the layer. For that time, the journal's words in `now` name it, and the depth is one more.
static PyObject* call_layer(PyObject* outputs, PyObject* info, int64_t* now, PyObject* call, PyObject* const* args,
                            size_t count, PyObject* keywords) {
  PyObject** depth = &FIELD(outputs, OutputScans, _depth);
  const long outer_depth = PyLong_AsLong(*depth);
  const int64_t outer_layer = now[LAYER_WORD];
  now[LAYER_WORD] = PyLong_AsLong(FIELD(info, LayerInfo, column));
  if (put(depth, PyLong_FromLong(outer_depth + 1)) < 0) {
    return NULL;
  }

  PyObject* result = PyObject_Vectorcall(call, args, count, keywords);
  if (!result) {
    return NULL;
  }

  now[LAYER_WORD] = outer_layer;
  if (put(depth, PyLong_FromLong(outer_depth)) < 0) {
    Py_CLEAR(result);
  }
  return result;
}

// Calls the layer and queues the scan of its result.
static PyObject* call_and_scan(PyObject* outputs, PyObject* info, int64_t* now, PyObject* call, PyObject* const* args,
                               size_t count, PyObject* keywords) {
  PyObject* scanner = scanner_to_cover(outputs, info, args, count);
  if (!scanner) {
    return NULL;
  }
  PyObject* result = call_layer(outputs, info, now, call, args, count, keywords);
  if (result && scanner != Py_None && truth_of(call_method(scanner, name.cover_deferred)) < 0) {
    Py_CLEAR(result);
  }
  Py_DECREF(scanner);
  if (!result) {
    return NULL;
  }

  PyObject* inventory = FIELD(info, LayerInfo, inventory);
  if (FIELD(inventory, Inventory, scans_layers) != Py_True) {
    return result;
  }
  if (scan_result(outputs, info, result) < 0) {
    if (report_failure(shared.fail_scans, outputs) < 0) {
      Py_CLEAR(result);
    }
  }
  return result;
}

// Returns a borrowed reference to the layer's LayerInfo, or NULL if the layer is not known.
static PyObject* find_info(PyObject* outputs, PyObject* layer) {
  PyObject* info = get_by_id(FIELD(outputs, OutputScans, _known), layer);
  if (!info || !refers_to(FIELD(info, LayerInfo, ref), layer)) {
    return NULL;
  }
  return info;
}

PyObject* handle_layer(PyObject* outputs, PyObject* call, PyObject* const* args, size_t count, PyObject* keywords) {
  const long depth = PyLong_AsLong(FIELD(outputs, OutputScans, _depth));
  if (!PyVectorcall_NARGS(count) || depth <= 0 || depth == MAX_LAYER_DEPTH) {
    return NULL;
  }
  PyObject* info = find_info(outputs, args[0]);
  if (!info) {
    return NULL;
  }
  PyObject* inventory = FIELD(info, LayerInfo, inventory);
  PyObject* now = FIELD(inventory, Inventory, now);
  if (inventory != FIELD(outputs, OutputScans, _inventory) || !PyMemoryView_Check(now)) {
    return NULL;
  }

  Py_INCREF(info);
  Py_INCREF(now);
  PyObject* result = call_and_scan(outputs, info, PyMemoryView_GET_BUFFER(now)->buf, call, args, count, keywords);
  Py_DECREF(now);
  Py_DECREF(info);
  return result;
}
