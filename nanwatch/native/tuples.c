// Makes a NamedTuple as quick to build and to read as a class with slots. Its own `__new__` is Python code, and the
// interpreter has no short way to its fields.
#include "native.h"

enum { MAX_CLASSES = 16, MAX_FIELDS = 8 };

typedef struct {
  PyObject *class, *names, *defaults;  // the defaults are those of the last fields
  PyMemberDef fields[MAX_FIELDS];
} Form;

static Form forms[MAX_CLASSES];
static int form_count;

// Whether each field has got a value. If not, the class's own `__new__` says what is wrong.
static int match_arguments(const Form* form, PyObject** values, PyObject* const* args, Py_ssize_t count,
                           PyObject* keywords) {
  const Py_ssize_t size = PyTuple_GET_SIZE(form->names), required = size - PyTuple_GET_SIZE(form->defaults);
  const Py_ssize_t named = keywords ? PyTuple_GET_SIZE(keywords) : 0;
  Py_ssize_t taken = 0;  // of the keywords, which must come in the order of the fields
  for (Py_ssize_t field = 0; field < size; ++field) {
    if (field < count) {
      values[field] = args[field];
    } else if (taken < named && PyTuple_GET_ITEM(keywords, taken) == PyTuple_GET_ITEM(form->names, field)) {
      values[field] = args[count + taken++];
    } else if (field >= required) {
      values[field] = PyTuple_GET_ITEM(form->defaults, field - required);
    } else {
      return 0;
    }
  }
  return count <= size && taken == named;
}

static PyObject* build_in_python(PyObject* class, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  PyObject* new = PyObject_GetAttrString(class, "__new__");
  PyObject* bound = new ? PyMethod_New(new, class) : NULL;
  PyObject* result = bound ? PyObject_Vectorcall(bound, args, count, keywords) : NULL;
  Py_XDECREF(new);
  Py_XDECREF(bound);
  return result;
}

static PyObject* build(PyObject* class, PyObject* const* args, size_t flags, PyObject* keywords) {
  const Form* form = forms;
  while (form->class != class) ++form;
  PyObject* values[MAX_FIELDS];
  const Py_ssize_t count = PyVectorcall_NARGS(flags);
  if (!match_arguments(form, values, args, count, keywords)) return build_in_python(class, args, count, keywords);
  PyObject* tuple = PyType_GenericAlloc((PyTypeObject*)class, PyTuple_GET_SIZE(form->names));
  for (Py_ssize_t field = 0; tuple && field < PyTuple_GET_SIZE(tuple); ++field) {
    PyTuple_SET_ITEM(tuple, field, new_reference(values[field]));
  }
#if PY_VERSION_HEX >= 0x030E0000
  if (tuple) ((PyTupleObject*)tuple)->ob_hash = -1;  // not yet worked out
#endif
  return tuple;
}

static int add_field(Form* form, Py_ssize_t field) {
  PyObject* title = PyTuple_GET_ITEM(form->names, field);
  const Py_ssize_t offset = offsetof(PyTupleObject, ob_item) + field * sizeof(PyObject*);
  form->fields[field] = (PyMemberDef){PyUnicode_AsUTF8(title), T_OBJECT_EX, offset, READONLY, NULL};
  PyObject* reader = PyDescr_NewMember((PyTypeObject*)form->class, &form->fields[field]);
  const int status = reader ? PyObject_SetAttr(form->class, title, reader) : -1;
  Py_XDECREF(reader);
  return status;
}

// quicken(class, names of its fields, their defaults)
static PyObject* quicken(PyObject* module, PyObject* args) {
  PyObject *class, *names, *defaults;
  if (!PyArg_ParseTuple(args, "O!O!O!", &PyType_Type, &class, &PyTuple_Type, &names, &PyTuple_Type, &defaults)) {
    return NULL;
  }
  if (form_count == MAX_CLASSES || PyTuple_GET_SIZE(names) > MAX_FIELDS) Py_RETURN_NONE;
  Form* form = &forms[form_count++];
  *form = (Form){new_reference(class), new_reference(names), new_reference(defaults)};
  for (Py_ssize_t field = 0; field < PyTuple_GET_SIZE(names); ++field) {
    if (add_field(form, field) < 0) return NULL;
  }
  ((PyTypeObject*)class)->tp_vectorcall = build;
  Py_RETURN_NONE;
}

PyMethodDef tuple_functions[] = {{"quicken", quicken, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
