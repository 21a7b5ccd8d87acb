// Defines the module nanwatch.native._compiled, and how it learns about the Python code's classes.
#include "native.h"

#include <string.h>

struct Names name;
struct Shared shared;
struct Offsets offsets;

int report_failure(PyObject* handler, PyObject* first) {
  PyObject* type;
  PyObject* error;
  PyObject* traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) {
    PyException_SetTraceback(error, traceback);
  }
  const int status = truth_of(PyObject_CallFunctionObjArgs(handler, first, error, NULL));
  Py_XDECREF(type);
  Py_XDECREF(error);
  Py_XDECREF(traceback);
  return status;
}

// Finds where the instances of a class keep one of its `__slots__`.
static int find_offset(PyObject* class, const char* field, Py_ssize_t* offset) {
  if (PyType_Check(class)) {
    for (PyMemberDef* member = ((PyTypeObject*)class)->tp_members; member && member->name; ++member) {
      if (strcmp(member->name, field) == 0) {
        *offset = member->offset;
        return 0;
      }
    }
  }
  PyErr_Format(PyExc_TypeError, "the compiled core needs the slot %s in %R", field, class);
  return -1;
}

// Keeps one object in `shared`. If it is a class, this also finds the offsets of the slots that FIELDS lists for it.
static int share_one(const char* key, PyObject* object) {
#define FIND_OFFSET(class, field)                                                              \
  if (strcmp(key, #class) == 0 && find_offset(object, #field, &offsets.class##_##field) < 0) { \
    return -1;                                                                                 \
  }
  FIELDS(FIND_OFFSET)

#define KEEP_OBJECT(text)                            \
  if (strcmp(key, #text) == 0) {                     \
    return put(&shared.text, new_reference(object)); \
  }
  SHARED(KEEP_OBJECT)

  PyErr_Format(PyExc_TypeError, "the compiled core has no use for %s", key);
  return -1;
}

// Implements share(**objects).
static PyObject* share(PyObject* module, PyObject* args, PyObject* keywords) {
  Py_ssize_t position = 0;
  PyObject* key;
  PyObject* object;
  while (keywords && PyDict_Next(keywords, &position, &key, &object)) {
    const char* text = PyUnicode_AsUTF8(key);
    if (!text || share_one(text, object) < 0) {
      return NULL;
    }
  }
  Py_RETURN_NONE;
}

static int replace_methods(PyObject* class, PyMethodDef* methods) {
  for (PyMethodDef* method = methods; method->ml_name; ++method) {
    PyObject* twin = PyDescr_NewMethod((PyTypeObject*)class, method);
    if (!twin) {
      return -1;
    }
    const int status = PyObject_SetAttrString(class, method->ml_name, twin);
    Py_DECREF(twin);
    if (status < 0) {
      return -1;
    }
  }
  return 0;
}

// Implements use_twin_methods(class).
static PyObject* use_twin_methods(PyObject* module, PyObject* class) {
  if (class == shared.Tape) {
    return none_unless_failed(replace_methods(class, tape_methods));
  }
  if (class == shared.Recorder) {
    return none_unless_failed(replace_methods(class, recorder_methods));
  }
  return PyErr_Format(PyExc_TypeError, "the compiled core has no twins for %R", class);
}

static PyMethodDef functions[] = {
    {"share", (PyCFunction)(void (*)(void))share, METH_VARARGS | METH_KEYWORDS, NULL},
    {"use_twin_methods", use_twin_methods, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_compiled", NULL, -1, functions};

static int add_type(PyObject* module, const char* attribute, PyTypeObject* type) {
  if (PyType_Ready(type) < 0) {
    return -1;
  }
  return PyObject_SetAttrString(module, attribute, (PyObject*)type);
}

static int fill_module(PyObject* module) {
  // MSVC does not take the addresses of Python's functions for constants, so they are set here.
  WrapperType.tp_call = PyVectorcall_Call;
  QueueType.tp_new = PyType_GenericNew;
  CudaQueueType.tp_base = &QueueType;

  if (PyModule_AddFunctions(module, site_functions) < 0 || PyModule_AddFunctions(module, tensor_functions) < 0) {
    return -1;
  }
  if (add_type(module, "Wrapper", &WrapperType) < 0 || add_type(module, "observing", &ObservingType) < 0) {
    return -1;
  }
  if (add_type(module, "Queue", &QueueType) < 0 || add_type(module, "CudaQueue", &CudaQueueType) < 0) {
    return -1;
  }
  return PyModule_AddStringConstant(module, "instructions", choose_instructions());
}

PyMODINIT_FUNC PyInit__compiled(void) {
#define INTERN_NAME(text)                        \
  name.text = PyUnicode_InternFromString(#text); \
  if (!name.text) {                              \
    return NULL;                                 \
  }
  NAMES(INTERN_NAME)

  PyObject* module = PyModule_Create(&definition);
  if (module && fill_module(module) < 0) {
    Py_CLEAR(module);
  }
  return module;
}
