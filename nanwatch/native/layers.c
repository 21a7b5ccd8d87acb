// The twin of OutputScans.on_layer in capture/outputs.py, for a known layer of the running model.
#include "native.h"

enum { LAYER_WORD = 2, DEEP = 24 };  // as in storage/journal.py and capture/outputs.py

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

static int scan_result(PyObject* outputs, PyObject* info, PyObject* result) {
  if (refers_to(FIELD(outputs, OutputScans, _last_output), result)) return 0;
  PyObject *scanner = FIELD(outputs, OutputScans, scanner), *is_scanned = FIELD(info, LayerInfo, is_scanned);
  if (!IS(result, Tensor) || (is_scanned == Py_True && !PyObject_TypeCheck(scanner, &QueueType))) {
    return truth_of(PyObject_CallMethodObjArgs(outputs, name._scan, info, result, NULL));
  }
  put(&FIELD(outputs, OutputScans, _is_last_scanned), new_reference(is_scanned));
  if (put(&FIELD(outputs, OutputScans, _last_output), PyWeakref_NewRef(result, NULL)) < 0) return -1;
  if (is_scanned != Py_True) return 0;
  scanner = new_reference(FIELD(outputs, OutputScans, scanner));
  const int status = queue_tensor(scanner, result, FIELD(info, LayerInfo, gives_floats) == Py_True,
                                  FIELD(info, LayerInfo, is_guarded) == Py_True);
  Py_DECREF(scanner);
  return status < 0 ? -1 : PyList_Append(FIELD(outputs, OutputScans, layers), info);
}

// A failure of the scan is nanwatch's own, and goes to OutputScans._fail.
static int report_failure(PyObject* outputs) {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);
  int status = truth_of(PyObject_CallMethodObjArgs(outputs, name._fail, error, NULL));
  Py_XDECREF(type);
  Py_XDECREF(error);
  Py_XDECREF(traceback);
  return status;
}

static PyObject* run_layer(PyObject* outputs, PyObject* info, int64_t* now, PyObject* call, PyObject* const* args,
                           size_t count, PyObject* keywords) {
  if (FIELD(info, LayerInfo, may_guard) == Py_True && PyVectorcall_NARGS(count) > 1 &&
      truth_of(PyObject_CallMethodObjArgs(outputs, name._note_guard, info, args[1], NULL)) < 0) {
    return NULL;
  }
  PyObject** depth = &FIELD(outputs, OutputScans, _depth);
  const long outer_depth = PyLong_AsLong(*depth);
  const int64_t outer_layer = now[LAYER_WORD];
  const int scans_layers = FIELD(FIELD(info, LayerInfo, inventory), Inventory, scans_layers) == Py_True;
  now[LAYER_WORD] = PyLong_AsLong(FIELD(info, LayerInfo, column));
  if (put(depth, PyLong_FromLong(outer_depth + 1)) < 0) return NULL;
  PyObject* result = PyObject_Vectorcall(call, args, count, keywords);
  if (!result) return NULL;
  now[LAYER_WORD] = outer_layer;
  if (put(depth, PyLong_FromLong(outer_depth)) < 0) Py_CLEAR(result);
  if (result && scans_layers && scan_result(outputs, info, result) < 0 && report_failure(outputs) < 0) Py_CLEAR(result);
  return result;
}

PyObject* handle_layer(PyObject* outputs, PyObject* call, PyObject* const* args, size_t count, PyObject* keywords) {
  const long depth = PyLong_AsLong(FIELD(outputs, OutputScans, _depth));
  if (!PyVectorcall_NARGS(count) || depth <= 0 || depth == DEEP) return NULL;
  PyObject* info = get_by_id(FIELD(outputs, OutputScans, _known), args[0]);
  if (!info || !refers_to(FIELD(info, LayerInfo, ref), args[0])) return NULL;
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
