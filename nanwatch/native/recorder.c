// Defines the twin of Recorder.record_op in capture/recorder.py, for an op that only computes, while nothing is traced.
#include "native.h"

// Holds the arguments of record_op.
typedef struct {
  PyObject* spec;
  PyObject* args;
  PyObject* kwargs;
} Op;

// Returns whether the twin can record this op.
static int is_ordinary(PyObject* recorder, const Op* op) {
  if (!IS(op->spec, OpSpec) || FIELD(op->spec, OpSpec, only_computes) != Py_True) {
    return 0;
  }
  if (FIELD(recorder, Recorder, trace) != Py_None || !PyTuple_Check(op->args) || !PyDict_Check(op->kwargs)) {
    return 0;
  }
  PyObject* out = PyDict_GetItem(op->kwargs, name.out);
  return !out || out == Py_None;
}

// Implements Recorder._begin_op.
static PyObject* begin_op(PyObject* tape, const Op* op) {
  PyObject* state = PyObject_Vectorcall(shared.current_execution_state, NULL, 0, NULL);
  if (!state) {
    return NULL;
  }
  PyObject* entry = NULL;
  PyObject* call = find_user_call(NULL);
  if (call) {
    PyObject* site = PyTuple_GET_ITEM(call, 0);
    PyObject* api_call = PyTuple_GET_ITEM(call, 1);
    entry = PyObject_CallMethodObjArgs(tape, name.begin, op->spec, op->args, op->kwargs, site, api_call, state, NULL);
    Py_DECREF(call);
  }
  Py_DECREF(state);
  return entry;
}

// Implements Recorder._outputs_of for a tensor or a tuple of tensors, and calls that method for any other result.
static PyObject* outputs_of(PyObject* recorder, const Op* op, PyObject* result) {
  if (IS(result, Tensor)) {
    PyObject* outputs = PyList_New(1);
    if (outputs) {
      PyList_SET_ITEM(outputs, 0, new_reference(result));
    }
    return outputs;
  }
  if (PyTuple_CheckExact(result) && count_tensors(result) == PyTuple_GET_SIZE(result)) {
    return PySequence_List(result);
  }
  return PyObject_CallMethodObjArgs(recorder, name._outputs_of, op->spec, op->args, op->kwargs, result, NULL);
}

static int finish_op(PyObject* recorder, PyObject* tape, PyObject* entry, const Op* op, PyObject* result) {
  PyObject* outputs = outputs_of(recorder, op, result);
  if (!outputs) {
    return -1;
  }
  const int status = truth_of(PyObject_CallMethodObjArgs(tape, name.finish, entry, outputs, NULL));
  Py_DECREF(outputs);
  return status;
}

// Reports the error that is set as nanwatch's own. It fails if the error is to go on to the user.
static int report_internal_error(void) {
  return report_failure(shared.report_internal_error, name.recorder);
}

// Implements Recorder.record_op(spec, args, kwargs).
static PyObject* record_op(PyObject* recorder, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 3, 3)) {
    return NULL;
  }
  const Op op = {args[0], args[1], args[2]};
  if (!is_ordinary(recorder, &op)) {
    return PyObject_CallFunctionObjArgs(shared.record_op, recorder, op.spec, op.args, op.kwargs, NULL);
  }

  PyObject* tape = FIELD(recorder, Recorder, tape);
  PyObject* entry = begin_op(tape, &op);
  if (!entry && report_internal_error() < 0) {
    return NULL;
  }
  PyObject* result = PyObject_Call(FIELD(op.spec, OpSpec, function), op.args, op.kwargs);
  if (result && entry && finish_op(recorder, tape, entry, &op, result) < 0) {
    if (report_internal_error() < 0) {
      Py_CLEAR(result);
    }
  }
  Py_XDECREF(entry);
  return result;
}

PyMethodDef recorder_methods[] = {
    {"record_op", FAST(record_op), NULL},
    {NULL, NULL, 0, NULL},
};
