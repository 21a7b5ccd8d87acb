// Defines the twins of user_site, user_call and user_stack in core/sites.py.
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

enum {
  CACHED_CALLS = 4096,
  ALIGNMENT_BITS = 4,  // these lowest bits of an object's address are the same for all objects
  HASH_FACTOR = 31,
  MAX_STACK_ITEMS = 128,  // as in core/sites.py
};

// Does as `pair_of`, but returns an instance of a NamedTuple.
static PyObject* named_pair(PyObject* class, PyObject* first, PyObject* second) {
  PyObject* args = Py_BuildValue("(N)", pair_of(first, second));
  if (!args) {
    return NULL;
  }
  PyObject* pair = PyTuple_Type.tp_new((PyTypeObject*)class, args, NULL);
  Py_DECREF(args);
  return pair;
}

// Returns whether the frame runs the user's code, or -1 on an error.
static int is_user_frame(PyFrameObject* frame, PyCodeObject* code) {
  PyObject* is_user = PyDict_GetItemWithError(shared.is_user_by_file, code->co_filename);
  if (is_user) {
    return is_user == Py_True;
  }
  if (PyErr_Occurred()) {
    return -1;
  }
  return truth_of(call_with(shared.classify, (PyObject*)frame));
}

// Returns a new reference to the user's innermost frame, or NULL if there is none or on an error. The code of each
// frame on the way is appended to the list `codes`.
static PyFrameObject* find_user_frame(PyObject* boundary, PyObject* codes) {
  PyFrameObject* caller = PyEval_GetFrame();
  if (!caller) {
    return NULL;
  }
  PyFrameObject* frame = PyFrame_GetBack(caller);
  while (frame && (PyObject*)frame != boundary) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    const int is_user = is_user_frame(frame, code);
    const int has_failed = is_user < 0 || (!is_user && PyList_Append(codes, (PyObject*)code) < 0);
    Py_DECREF(code);
    if (has_failed) {
      break;
    }
    if (is_user) {
      return frame;
    }
    Py_SETREF(frame, PyFrame_GetBack(frame));
  }
  Py_XDECREF(frame);
  return NULL;
}

// Returns the frame's Site. If there is no frame, it returns None, unless an error is set.
static PyObject* site_of(PyFrameObject* frame) {
  if (!frame) {
    if (PyErr_Occurred()) {
      return NULL;
    }
    Py_RETURN_NONE;
  }
  return named_pair(shared.Site, (PyObject*)PyFrame_GetCode(frame), PyLong_FromLong(PyFrame_GetLineNumber(frame)));
}

// Builds what user_call returns: a Site and an ApiCall.
static PyObject* new_call(PyFrameObject* frame, Py_ssize_t offset, PyObject* codes) {
  PyObject* site = site_of(frame);
  if (!site) {
    return NULL;
  }
  PyObject* api_call = named_pair(shared.ApiCall, PyLong_FromSsize_t(offset), PyList_AsTuple(codes));
  return pair_of(site, api_call);
}

// Returns whether `call` was made at this offset in the user's code, through these codes.
static int is_same_call(PyObject* call, PyObject* user_code, Py_ssize_t offset, PyObject* codes) {
  PyObject* site = PyTuple_GET_ITEM(call, 0);
  PyObject* api_call = PyTuple_GET_ITEM(call, 1);
  if (PyTuple_GET_ITEM(site, 0) != user_code || PyLong_AsSsize_t(PyTuple_GET_ITEM(api_call, 0)) != offset) {
    return 0;
  }
  PyObject* its_codes = PyTuple_GET_ITEM(api_call, 1);
  if (PyTuple_GET_SIZE(its_codes) != PyList_GET_SIZE(codes)) {
    return 0;
  }
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(codes); ++index) {
    if (PyTuple_GET_ITEM(its_codes, index) != PyList_GET_ITEM(codes, index)) {
      return 0;
    }
  }
  return 1;
}

static size_t hash_of_call(PyObject* user_code, Py_ssize_t offset, PyObject* codes) {
  size_t hash = ((size_t)user_code >> ALIGNMENT_BITS) + (size_t)offset;
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(codes); ++index) {
    hash = HASH_FACTOR * hash + ((size_t)PyList_GET_ITEM(codes, index) >> ALIGNMENT_BITS);
  }
  return hash;
}

// Does as `new_call`, with a cache, since a step makes the same calls as the last one. A hit saves the garbage
// collector three objects for each op, and saves Python its search for the line number.
static PyObject* cached_call(PyFrameObject* frame, PyObject* codes) {
  static PyObject* cache[CACHED_CALLS];
  const Py_ssize_t offset = number_of(PyObject_GetAttr((PyObject*)frame, name.f_lasti));
  if (offset < 0 && PyErr_Occurred()) {
    return NULL;
  }
  PyObject* user_code = (PyObject*)PyFrame_GetCode(frame);
  Py_DECREF(user_code);  // the frame keeps it alive

  PyObject** cached = &cache[hash_of_call(user_code, offset, codes) % CACHED_CALLS];
  if (*cached && is_same_call(*cached, user_code, offset, codes)) {
    return new_reference(*cached);
  }
  PyObject* call = new_call(frame, offset, codes);
  if (call) {
    put(cached, new_reference(call));
  }
  return call;
}

PyObject* find_user_call(PyObject* boundary) {
  PyObject* codes = PyList_New(0);
  if (!codes) {
    return NULL;
  }
  PyObject* call;
  PyFrameObject* frame = find_user_frame(boundary, codes);
  if (frame) {
    call = cached_call(frame, codes);
    Py_DECREF(frame);
  } else {
    call = new_call(NULL, -1, codes);
  }
  Py_DECREF(codes);
  return call;
}

// Implements user_call(boundary=None).
static PyObject* user_call(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 0, 1)) {
    return NULL;
  }
  PyObject* boundary = count ? args[0] : NULL;
  return find_user_call(boundary);
}

// Implements user_site(boundary=None).
static PyObject* user_site(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  PyObject* call = user_call(module, args, count);
  if (!call) {
    return NULL;
  }
  PyObject* site = new_reference(PyTuple_GET_ITEM(call, 0));
  Py_DECREF(call);
  return site;
}

// Adds the frame's code and offset to `items` if it runs the user's code. Returns the new count, or -1 on an error.
static int add_user_frame(PyFrameObject* frame, PyObject** items, int count) {
  PyCodeObject* code = PyFrame_GetCode(frame);
  Py_DECREF(code);  // the frame keeps it alive
  const int is_user = is_user_frame(frame, code);
  if (is_user <= 0) {
    return is_user < 0 ? -1 : count;
  }
  PyObject* offset = PyObject_GetAttr((PyObject*)frame, name.f_lasti);
  if (!offset) {
    return -1;
  }
  items[count] = new_reference((PyObject*)code);
  items[count + 1] = offset;
  return count + 2;
}

PyObject* find_user_stack(PyObject* boundary) {
  PyObject* items[MAX_STACK_ITEMS];
  int count = 0;
  PyFrameObject* caller = PyEval_GetFrame();
  PyFrameObject* frame = caller ? PyFrame_GetBack(caller) : NULL;
  while (frame && (PyObject*)frame != boundary && count < MAX_STACK_ITEMS) {
    const int new_count = add_user_frame(frame, items, count);
    if (new_count < 0) {
      break;
    }
    count = new_count;
    Py_SETREF(frame, PyFrame_GetBack(frame));
  }
  Py_XDECREF(frame);

  PyObject* stack = PyErr_Occurred() ? NULL : PyTuple_New(count);
  for (int index = 0; index < count; ++index) {
    if (stack) {
      PyTuple_SET_ITEM(stack, index, items[index]);
    } else {
      Py_DECREF(items[index]);
    }
  }
  return stack;
}

// Implements user_stack(boundary=None).
static PyObject* user_stack(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 0, 1)) {
    return NULL;
  }
  PyObject* boundary = count ? args[0] : NULL;
  return find_user_stack(boundary);
}

PyMethodDef site_functions[] = {
    {"user_stack", FAST(user_stack), NULL},
    {"user_site", FAST(user_site), NULL},
    {"user_call", FAST(user_call), NULL},
    {NULL, NULL, 0, NULL},
};
