// The module nanwatch.native._compiled, and how it comes to know the Python code's classes.
#include "native.h"

#include <string.h>

struct Names name;
struct Shared shared;
struct Offsets offsets;

int report_failure(PyObject* handler, PyObject* first) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);
  const int status = truth_of(PyObject_CallFunctionObjArgs(handler, first, error, NULL));
  Py_XDECREF(type);
  Py_XDECREF(error);
  Py_XDECREF(traceback);
  return status;
}

static int find_slot(PyObject* class, const char* field, Py_ssize_t* offset) {
  PyMemberDef* member = PyType_Check(class) ? ((PyTypeObject*)class)->tp_members : NULL;
  for (; member && member->name; ++member) {
    if (!strcmp(member->name, field)) {
      *offset = member->offset;
      return 0;
    }
  }
  PyErr_Format(PyExc_TypeError, "the compiled core needs the slot %s in %R", field, class);
  return -1;
}

static int share_one(const char* title, PyObject* object) {
#define FIND_FIELD(class, field) \
  if (!strcmp(title, #class) && find_slot(object, #field, &offsets.class##_##field) < 0) return -1;
  FIELDS(FIND_FIELD)
#define KEEP_OBJECT(text) \
  if (!strcmp(title, #text)) return put(&shared.text, new_reference(object));
  SHARED(KEEP_OBJECT)
  PyErr_Format(PyExc_TypeError, "the compiled core has no use for %s", title);
  return -1;
}

// share(**objects)
static PyObject* share(PyObject* module, PyObject* args, PyObject* keywords) {
  PyObject *key, *object;
  for (Py_ssize_t position = 0; keywords && PyDict_Next(keywords, &position, &key, &object);) {
    const char* title = PyUnicode_AsUTF8(key);
    if (!title || share_one(title, object) < 0) return NULL;
  }
  Py_RETURN_NONE;
}

// take_over(class): puts the twins of its methods in their place.
static PyObject* take_over(PyObject* module, PyObject* class) {
  PyMethodDef* method = class == shared.Tape ? tape_methods : class == shared.Recorder ? recorder_methods : NULL;
  if (!method) return PyErr_Format(PyExc_TypeError, "the compiled core has no twins for %R", class);
  for (; method->ml_name; ++method) {
    PyObject* twin = PyDescr_NewMethod((PyTypeObject*)class, method);
    const int status = twin ? PyObject_SetAttrString(class, method->ml_name, twin) : -1;
    Py_XDECREF(twin);
    if (status < 0) return NULL;
  }
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"share", (PyCFunction)(void (*)(void))share, METH_VARARGS | METH_KEYWORDS, NULL},
    {"take_over", take_over, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_compiled", NULL, -1, functions};

static int add_type(PyObject* module, const char* title, PyTypeObject* type) {
  if (PyType_Ready(type) < 0) return -1;
  return PyObject_SetAttrString(module, title, (PyObject*)type);
}

static int fill(PyObject* module) {
  PyMethodDef* tables[] = {site_functions, tensor_functions};
  for (size_t index = 0; index < sizeof tables / sizeof *tables; ++index) {
    if (PyModule_AddFunctions(module, tables[index]) < 0) return -1;
  }
  WrapperType.tp_call = PyVectorcall_Call;  // these are no constants to MSVC
  QueueType.tp_new = PyType_GenericNew;
  if (add_type(module, "Wrapper", &WrapperType) < 0 || add_type(module, "observing", &ObservingType) < 0) return -1;
  if (add_type(module, "Queue", &QueueType) < 0) return -1;
  return PyModule_AddStringConstant(module, "instructions", choose_instructions());
}

PyMODINIT_FUNC PyInit__compiled(void) {
#define INTERN_NAME(text) \
  if (!(name.text = PyUnicode_InternFromString(#text))) return NULL;
  NAMES(INTERN_NAME)

  PyObject* module = PyModule_Create(&definition);
  if (module && fill(module) < 0) Py_CLEAR(module);
  return module;
}
