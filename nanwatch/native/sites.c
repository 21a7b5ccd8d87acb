// The twins of user_site and user_call in core/sites.py.
#include "native.h"

#if PY_VERSION_HEX < 0x03090000
static PyCodeObject* PyFrame_GetCode(PyFrameObject* frame) {
  return (PyCodeObject*)new_reference((PyObject*)frame->f_code);
}

static PyFrameObject* PyFrame_GetBack(PyFrameObject* frame) {
  Py_XINCREF(frame->f_back);
  return frame->f_back;
}
#endif

enum { KNOWN_CALLS = 4096 };

// An instance of a NamedTuple of two. It consumes both, which may be NULL.
static PyObject* named_pair(PyObject* class, PyObject* first, PyObject* second) {
  PyObject* args = Py_BuildValue("(N)", pair_of(first, second));
  PyObject* pair = args ? PyTuple_Type.tp_new((PyTypeObject*)class, args, NULL) : NULL;
  Py_XDECREF(args);
  return pair;
}

static int is_users(PyFrameObject* frame, PyCodeObject* code) {
  PyObject* verdict = PyDict_GetItemWithError(shared.is_users, code->co_filename);
  if (verdict) return verdict == Py_True;
  return PyErr_Occurred() ? -1 : truth_of(call_with(shared.classify, (PyObject*)frame));
}

// A new reference; NULL if there is none, or on an error. The codes on the way go into `passed`.
static PyFrameObject* find_users_frame(PyObject* boundary, PyObject* passed) {
  PyFrameObject* caller = PyEval_GetFrame();
  PyFrameObject* frame = caller ? PyFrame_GetBack(caller) : NULL;
  while (frame && (PyObject*)frame != boundary) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    int verdict = is_users(frame, code);
    if (!verdict) verdict = PyList_Append(passed, (PyObject*)code);
    Py_DECREF(code);
    if (verdict > 0) return frame;
    Py_SETREF(frame, verdict < 0 ? NULL : PyFrame_GetBack(frame));
  }
  Py_XDECREF(frame);
  return NULL;
}

static PyObject* site_of(PyFrameObject* frame) {
  if (!frame) return PyErr_Occurred() ? NULL : new_reference(Py_None);
  return named_pair(shared.Site, (PyObject*)PyFrame_GetCode(frame), PyLong_FromLong(PyFrame_GetLineNumber(frame)));
}

static PyObject* new_call(PyFrameObject* frame, Py_ssize_t offset, PyObject* passed) {
  PyObject* site = site_of(frame);
  if (!site) return NULL;
  return pair_of(site, named_pair(shared.ApiCall, PyLong_FromSsize_t(offset), PyList_AsTuple(passed)));
}

static int is_same_call(PyObject* call, PyObject* code, Py_ssize_t offset, PyObject* passed) {
  PyObject *site = PyTuple_GET_ITEM(call, 0), *api_call = PyTuple_GET_ITEM(call, 1);
  PyObject* codes = PyTuple_GET_ITEM(api_call, 1);
  int is_same = PyTuple_GET_ITEM(site, 0) == code && PyLong_AsSsize_t(PyTuple_GET_ITEM(api_call, 0)) == offset &&
                PyTuple_GET_SIZE(codes) == PyList_GET_SIZE(passed);
  for (Py_ssize_t index = 0; is_same && index < PyList_GET_SIZE(passed); ++index) {
    is_same = PyTuple_GET_ITEM(codes, index) == PyList_GET_ITEM(passed, index);
  }
  return is_same;
}

// A step makes the same calls as the last. To share their answers spares the collector three objects for each op, and
// Python its search for the line.
static PyObject* known_or_new_call(PyFrameObject* frame, PyObject* passed) {
  static PyObject* known[KNOWN_CALLS];
  const Py_ssize_t offset = number_of(PyObject_GetAttr((PyObject*)frame, name.f_lasti));
  if (offset < 0 && PyErr_Occurred()) return NULL;
  PyObject* code = (PyObject*)PyFrame_GetCode(frame);
  Py_DECREF(code);  // the frame holds it
  size_t hash = ((size_t)code >> 4) + (size_t)offset;
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(passed); ++index) {
    hash = 31 * hash + ((size_t)PyList_GET_ITEM(passed, index) >> 4);
  }
  PyObject** place = &known[hash % KNOWN_CALLS];
  if (*place && is_same_call(*place, code, offset, passed)) return new_reference(*place);
  PyObject* call = new_call(frame, offset, passed);
  if (call) put(place, new_reference(call));
  return call;
}

PyObject* find_user_call(PyObject* boundary) {
  PyObject* passed = PyList_New(0);
  if (!passed) return NULL;
  PyFrameObject* frame = find_users_frame(boundary, passed);
  PyObject* call = frame ? known_or_new_call(frame, passed) : new_call(NULL, -1, passed);
  Py_XDECREF(frame);
  Py_DECREF(passed);
  return call;
}

static PyObject* user_call(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  return has_arguments(count, 0, 1) ? find_user_call(count ? args[0] : NULL) : NULL;
}

static PyObject* user_site(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  PyObject* call = user_call(module, args, count);
  if (call) Py_SETREF(call, new_reference(PyTuple_GET_ITEM(call, 0)));
  return call;
}

PyMethodDef site_functions[] = {
    {"user_site", FAST(user_site), NULL},
    {"user_call", FAST(user_call), NULL},
    {NULL, NULL, 0, NULL},
};
