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

static int is_users(PyFrameObject* frame, PyCodeObject* code) {
  PyObject* verdict = PyDict_GetItemWithError(shared.is_users, code->co_filename);
  if (verdict) return verdict == Py_True;
  return PyErr_Occurred() ? -1 : truth_of(call_with(shared.classify, (PyObject*)frame));
}

// A new reference; NULL if there is none, or on an error. The codes on the way go into `passed`, if that is given.
static PyFrameObject* find_users_frame(PyObject* boundary, PyObject* passed) {
  PyFrameObject* caller = PyEval_GetFrame();
  PyFrameObject* frame = caller ? PyFrame_GetBack(caller) : NULL;
  while (frame && (PyObject*)frame != boundary) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    int verdict = is_users(frame, code);
    if (!verdict && passed) verdict = PyList_Append(passed, (PyObject*)code);
    Py_DECREF(code);
    if (verdict > 0) return frame;
    Py_SETREF(frame, verdict < 0 ? NULL : PyFrame_GetBack(frame));
  }
  Py_XDECREF(frame);
  return NULL;
}

static PyObject* site_of(PyFrameObject* frame) {
  if (!frame) return PyErr_Occurred() ? NULL : new_reference(Py_None);
  PyObject* line = PyLong_FromLong(PyFrame_GetLineNumber(frame));
  return named_tuple(shared.Site, 2, (PyObject*[]){(PyObject*)PyFrame_GetCode(frame), line});
}

static PyObject* user_site(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 0, 1)) return NULL;
  PyFrameObject* frame = find_users_frame(count ? args[0] : NULL, NULL);
  PyObject* site = site_of(frame);
  Py_XDECREF(frame);
  return site;
}

PyObject* find_user_call(PyObject* boundary) {
  PyObject* passed = PyList_New(0);
  if (!passed) return NULL;
  PyFrameObject* frame = find_users_frame(boundary, passed);
  PyObject *site = site_of(frame), *entrance = NULL;
  if (site) {
    PyObject* offset = frame ? PyObject_GetAttr((PyObject*)frame, name.f_lasti) : PyLong_FromLong(-1);
    entrance = named_tuple(shared.Entrance, 2, (PyObject*[]){offset, PyList_AsTuple(passed)});
  }
  PyObject* call = entrance ? PyTuple_Pack(2, site, entrance) : NULL;
  Py_XDECREF(site);
  Py_XDECREF(entrance);
  Py_XDECREF(frame);
  Py_DECREF(passed);
  return call;
}

static PyObject* user_call(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  return has_arguments(count, 0, 1) ? find_user_call(count ? args[0] : NULL) : NULL;
}

PyMethodDef site_functions[] = {
    {"user_site", FAST(user_site), NULL},
    {"user_call", FAST(user_call), NULL},
    {NULL, NULL, 0, NULL},
};
