// The twin of OutputScans.on_layer in capture/outputs.py, for a known layer of the running model.
#include "native.h"

enum { LAYER_WORD = 2, MAX_LAYER_DEPTH = 20 };  // as in storage/journal.py and framework/observers.py

// `ref` is a weak reference, or a function that stands for a dead one.
static int refers_to(PyObject* ref, PyObject* object) {
  if (!PyWeakref_Check(ref)) return 0;
#if PY_VERSION_HEX < 0x030D0000
  return PyWeakref_GET_OBJECT(ref) == object && object != Py_None;
#else
  PyObject* target = NULL;
  PyWeakref_GetRef(ref, &target);
  Py_XDECREF(target);
  return target == object;
#endif
}

static int add_output(PyObject* outputs, PyObject* info, PyObject* tensor) {
  PyObject* scanner = FIELD(outputs, OutputScans, scanner);
  if (!PyObject_TypeCheck(scanner, &QueueType)) {
    return truth_of(PyObject_CallMethodObjArgs(outputs, name._add, info, tensor, NULL));
  }
  Py_INCREF(scanner);
  const int status = queue_tensor(scanner, tensor, FIELD(info, LayerInfo, is_guarded) == Py_True);
  Py_DECREF(scanner);
  return status < 0 ? -1 : PyList_Append(FIELD(outputs, OutputScans, layers), info);
}

static int scan_tensor(PyObject* outputs, PyObject* info, PyObject* tensor) {
  PyObject* is_scanned = FIELD(info, LayerInfo, is_scanned);
  put(&FIELD(outputs, OutputScans, _is_last_scanned), new_reference(is_scanned));
  if (put(&FIELD(outputs, OutputScans, _last_output), PyWeakref_NewRef(tensor, NULL)) < 0) return -1;
  return is_scanned == Py_True ? add_output(outputs, info, tensor) : 0;
}

static int scan_tuple(PyObject* outputs, PyObject* info, PyObject* tuple, Py_ssize_t tensors) {
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(tuple); ++index) {
    PyObject* item = PyTuple_GET_ITEM(tuple, index);
    if (item == Py_None) continue;
    if (tensors == 1 && refers_to(FIELD(outputs, OutputScans, _last_output), item)) return 0;
    if (add_output(outputs, info, item) < 0) return -1;
  }
  return put(&FIELD(outputs, OutputScans, _is_last_scanned), new_reference(Py_False));
}

static int scan_result(PyObject* outputs, PyObject* info, PyObject* result) {
  if (refers_to(FIELD(outputs, OutputScans, _last_output), result)) return 0;
  if (IS(result, Tensor)) return scan_tensor(outputs, info, result);
  const Py_ssize_t tensors = FIELD(info, LayerInfo, is_scanned) == Py_True ? count_tensors(result) : -1;
  if (tensors >= 0) return scan_tuple(outputs, info, result, tensors);
  return truth_of(PyObject_CallMethodObjArgs(outputs, name._scan, info, result, NULL));
}

// OutputScans._guarded_scanner, which is called only if it may have something to learn or to check.
static PyObject* guarded_scanner(PyObject* outputs, PyObject* info, PyObject* given) {
  PyObject* scanner = FIELD(outputs, OutputScans, scanner);
  const int may_be_waiting = PyObject_TypeCheck(scanner, &QueueType) ? is_waiting(scanner, given) : scanner != Py_None;
  if (!may_be_waiting && FIELD(info, LayerInfo, may_guard) != Py_True) Py_RETURN_NONE;
  return PyObject_CallMethodObjArgs(outputs, name._guarded_scanner, info, given, NULL);
}

static PyObject* call_layer(PyObject* outputs, PyObject* info, int64_t* now, PyObject* call, PyObject* const* args,
                            size_t count, PyObject* keywords) {
  PyObject** depth = &FIELD(outputs, OutputScans, _depth);
  const long outer_depth = PyLong_AsLong(*depth);
  const int64_t outer_layer = now[LAYER_WORD];
  now[LAYER_WORD] = PyLong_AsLong(FIELD(info, LayerInfo, column));
  if (put(depth, PyLong_FromLong(outer_depth + 1)) < 0) return NULL;
  PyObject* result = PyObject_Vectorcall(call, args, count, keywords);
  if (!result) return NULL;
  now[LAYER_WORD] = outer_layer;
  if (put(depth, PyLong_FromLong(outer_depth)) < 0) Py_CLEAR(result);
  return result;
}

static PyObject* run_layer(PyObject* outputs, PyObject* info, int64_t* now, PyObject* call, PyObject* const* args,
                           size_t count, PyObject* keywords) {
  PyObject* guarded = PyVectorcall_NARGS(count) > 1 ? guarded_scanner(outputs, info, args[1]) : new_reference(Py_None);
  if (!guarded) return NULL;
  PyObject* result = call_layer(outputs, info, now, call, args, count, keywords);
  if (result && guarded != Py_None && truth_of(PyObject_CallMethodObjArgs(guarded, name.vouch, NULL)) < 0) {
    Py_CLEAR(result);
  }
  Py_DECREF(guarded);
  const int scans_layers = FIELD(FIELD(info, LayerInfo, inventory), Inventory, scans_layers) == Py_True;
  const int has_failed = result && scans_layers && scan_result(outputs, info, result) < 0;
  if (has_failed && report_failure(shared.fail_scans, outputs) < 0) Py_CLEAR(result);
  return result;
}

// Borrowed; NULL if the layer is not known.
static PyObject* find_info(PyObject* outputs, PyObject* layer) {
  PyObject* info = get_by_id(FIELD(outputs, OutputScans, _known), layer);
  if (!info || !refers_to(FIELD(info, LayerInfo, ref), layer)) return NULL;
  return info;
}

PyObject* handle_layer(PyObject* outputs, PyObject* call, PyObject* const* args, size_t count, PyObject* keywords) {
  const long depth = PyLong_AsLong(FIELD(outputs, OutputScans, _depth));
  if (!PyVectorcall_NARGS(count) || depth <= 0 || depth == MAX_LAYER_DEPTH) return NULL;
  PyObject* info = find_info(outputs, args[0]);
  if (!info) return NULL;
  PyObject* inventory = FIELD(info, LayerInfo, inventory);
  PyObject* now = FIELD(inventory, Inventory, now);
  if (inventory != FIELD(outputs, OutputScans, _inventory) || !PyMemoryView_Check(now)) return NULL;

  Py_INCREF(info);
  Py_INCREF(now);
  PyObject* result = run_layer(outputs, info, PyMemoryView_GET_BUFFER(now)->buf, call, args, count, keywords);
  Py_DECREF(now);
  Py_DECREF(info);
  return result;
}
