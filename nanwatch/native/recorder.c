// The twin of Recorder.record_op in capture/recorder.py, for an op that only computes, while nothing is traced.
#include "native.h"

enum { SPEC, ARGS, KWARGS };  // its arguments

// Recorder._begin_op
static PyObject* begin_op(PyObject* tape, PyObject* const* given) {
  PyObject* execution_state = PyObject_Vectorcall(shared.current_execution_state, NULL, 0, NULL);
  PyObject *call = execution_state ? find_user_call(NULL) : NULL, *entry = NULL;
  if (call) {
    PyObject* site = PyTuple_GET_ITEM(call, 0);
    entry = PyObject_CallMethodObjArgs(tape, name.begin, given[SPEC], given[ARGS], given[KWARGS], site, execution_state, NULL);
  }
  if (entry) put(&FIELD(entry, Entry, api_call), new_reference(PyTuple_GET_ITEM(call, 1)));
  Py_XDECREF(execution_state);
  Py_XDECREF(call);
  return entry;
}

// Recorder._outputs_of
static PyObject* outputs_of(PyObject* recorder, PyObject* const* given, PyObject* result) {
  if (IS(result, Tensor)) {
    PyObject* outputs = PyList_New(1);
    if (outputs) PyList_SET_ITEM(outputs, 0, new_reference(result));
    return outputs;
  }
  if (PyTuple_CheckExact(result) && count_tensors(result) == PyTuple_GET_SIZE(result)) return PySequence_List(result);
  return PyObject_CallMethodObjArgs(recorder, name._outputs_of, given[SPEC], given[ARGS], given[KWARGS], result, NULL);
}

static int finish_op(PyObject* recorder, PyObject* tape, PyObject* entry, PyObject* const* given, PyObject* result) {
  PyObject* outputs = outputs_of(recorder, given, result);
  const int status = outputs ? truth_of(PyObject_CallMethodObjArgs(tape, name.finish, entry, outputs, NULL)) : -1;
  Py_XDECREF(outputs);
  return status;
}

// record_op(spec, args, kwargs)
static PyObject* record_op(PyObject* recorder, PyObject* const* given, Py_ssize_t count) {
  if (!has_arguments(count, 3, 3)) return NULL;
  PyObject *spec = given[SPEC], *args = given[ARGS], *kwargs = given[KWARGS];
  const int is_ordinary = IS(spec, OpSpec) && FIELD(spec, OpSpec, only_computes) == Py_True &&
                          FIELD(recorder, Recorder, trace) == Py_None && PyTuple_Check(args) && PyDict_Check(kwargs);
  PyObject* out = is_ordinary ? PyDict_GetItem(kwargs, name.out) : NULL;
  if (!is_ordinary || (out && out != Py_None)) {
    return PyObject_CallFunctionObjArgs(shared.record_op, recorder, spec, args, kwargs, NULL);
  }

  PyObject *tape = FIELD(recorder, Recorder, tape), *entry = begin_op(tape, given);
  if (!entry && report_failure(shared.report_internal_error, name.recorder) < 0) return NULL;
  PyObject* result = PyObject_Call(FIELD(spec, OpSpec, function), args, kwargs);
  if (result && entry && finish_op(recorder, tape, entry, given, result) < 0 &&
      report_failure(shared.report_internal_error, name.recorder) < 0) {
    Py_CLEAR(result);
  }
  Py_XDECREF(entry);
  return result;
}

PyMethodDef recorder_methods[] = {{"record_op", FAST(record_op), NULL}, {NULL, NULL, 0, NULL}};
