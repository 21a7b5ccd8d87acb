// Defines Queue, a base class with the twins of Scanner.add, add_deferred, add_all and flush in scan/scanner.py.
//
// It takes ordinary tensors: those that are dense, contiguous, real and on the scanner's device. On the CPU it scans
// each at once, and on a GPU it launches them in batches. Any other tensor goes to the scanner's `_scan_alone`.
#include "queue.h"

enum {
  MAX_PENDING_ELEMENTS = 8 << 20,  // as in scan/cuda.py
  LONG_SCAN_BYTES = 1 << 20,       // other threads may run while the CPU scans more than this
  MAX_DTYPES = 64,
};

// Caches the kind of each dtype that has been seen. Paddle 3 has two enums of dtypes, which use the same numbers.
static struct {
  PyObject* dtype;
  Py_ssize_t number;
  int kind;
} known_dtypes[MAX_DTYPES];
static int known_dtype_count;

// Asks `kind_of` for the tensor's kind. A complex tensor, or one that cannot be non-finite, gets NOT_MEASURED.
static int ask_for_kind(PyObject* tensor, int* kind) {
  *kind = NOT_MEASURED;
  PyObject* answer = call_with(shared.kind_of, tensor);
  if (!answer) {
    return -1;
  }
  if (answer != Py_None) {
    *kind = (int)PyLong_AsLong(answer);
  }
  Py_DECREF(answer);

  const Py_ssize_t width = number_of(call_with(shared.element_size, tensor));
  if (width < 0) {
    return -1;
  }
  if (width != width_of(*kind)) {
    *kind = NOT_MEASURED;
  }
  return 0;
}

// Finds the kind of a tensor with this dtype. It asks `kind_of` only for a dtype that is new.
static int find_kind_of_dtype(PyObject* tensor, PyObject* dtype, int* kind) {
  // Paddle 3 gives the same object for a dtype each time. That is far faster to compare than its number.
  for (int index = 0; index < known_dtype_count; ++index) {
    if (known_dtypes[index].dtype == dtype) {
      *kind = known_dtypes[index].kind;
      return 0;
    }
  }

  const Py_ssize_t number = number_of(PyObject_GetAttr(dtype, name.value));
  if (number < 0) {
    return -1;
  }
  for (int index = 0; index < known_dtype_count; ++index) {
    if (Py_TYPE(known_dtypes[index].dtype) == Py_TYPE(dtype) && known_dtypes[index].number == number) {
      *kind = known_dtypes[index].kind;
      return 0;
    }
  }

  if (ask_for_kind(tensor, kind) < 0) {
    return -1;
  }
  if (known_dtype_count < MAX_DTYPES) {
    known_dtypes[known_dtype_count].dtype = new_reference(dtype);
    known_dtypes[known_dtype_count].number = number;
    known_dtypes[known_dtype_count].kind = *kind;
    ++known_dtype_count;
  }
  return 0;
}

// Finds the tensor's kind. It asks Paddle for the dtype each time.
static int find_kind(PyObject* tensor, int* kind) {
  PyObject* dtype = get_property(shared.dtype, tensor);
  if (!dtype) {
    return -1;
  }
  const int status = find_kind_of_dtype(tensor, dtype, kind);
  Py_DECREF(dtype);
  return status;
}

// Returns whether the tensor is on the scanner's device, or -1 on an error.
static int is_here(Queue* self, PyObject* tensor, uint64_t address) {
  if (self->launcher) {
    return is_on_card(self, address);
  }
  if (self->all_are_here) {
    return 1;
  }
  return truth_of(PyObject_CallMethodObjArgs((PyObject*)self, name._is_here, tensor, NULL));
}

// Returns 1 for an ordinary tensor, and describes its memory in `extent`. Returns 0 for any other, and -1 on an error.
static int describe(Queue* self, PyObject* tensor, Extent* extent) {
  int status = truth_of(call_with(shared.is_dense, tensor));
  if (status > 0) {
    status = truth_of(call_with(shared.has_memory, tensor));
  }
  if (status > 0) {
    status = truth_of(call_with(shared.is_contiguous, tensor));
  }
  if (status <= 0) {
    return status;
  }

  PyObject* address = call_with(shared.data_ptr, tensor);
  if (!address) {
    return -1;
  }
  extent->address = 0;
  if (address != Py_None) {
    extent->address = (uintptr_t)PyLong_AsVoidPtr(address);
  }
  Py_DECREF(address);
  if (!extent->address) {
    return PyErr_Occurred() ? -1 : 0;
  }

  if (find_kind(tensor, &extent->kind) < 0) {
    return -1;
  }
  const Py_ssize_t elements = elements_of(tensor);
  if (elements < 0) {
    return -1;
  }
  extent->elements = elements;
  if (elements == 0 || extent->kind == NOT_MEASURED) {
    return 0;
  }
  return is_here(self, tensor, extent->address);
}

// Stores the counts of a non-finite tensor in the dict `bad`.
static int add_counts(PyObject* bad, Py_ssize_t index, const Reading* reading) {
  const unsigned long long nan = reading->nan;
  const unsigned long long posinf = reading->posinf;
  const unsigned long long neginf = reading->neginf;
  PyObject* key = PyLong_FromSsize_t(index);
  if (!key) {
    return -1;
  }
  int status = -1;
  PyObject* counts = PyObject_CallFunction(shared.Counts, "KKK", nan, posinf, neginf);
  if (counts) {
    status = PyDict_SetItem(bad, key, counts);
    Py_DECREF(counts);
  }
  Py_DECREF(key);
  return status;
}

// Adds one tensor's result to the containers of a `Readings`.
int add_reading(PyObject* peaks, PyObject* scalars, PyObject* bad, const Reading* reading) {
  const int is_bad = reading->nan || reading->posinf || reading->neginf;
  if (is_bad && add_counts(bad, PyList_GET_SIZE(peaks), reading) < 0) {
    return -1;
  }
  PyObject* peak = PyFloat_FromDouble(reading->peak);
  if (append_new(peaks, peak) < 0) {
    return -1;
  }
  if (is_bad || reading->first == -reading->peak) {
    return append_new(scalars, PyFloat_FromDouble(reading->first));
  }
  // A single element that is finite and positive is its own peak, and needs no second object.
  return PyList_Append(scalars, peak);
}

static int scan_on_host(Queue* self, const Extent* extent) {
  PyThreadState* thread = NULL;
  if (extent->elements * width_of(extent->kind) > LONG_SCAN_BYTES) {
    thread = PyEval_SaveThread();
  }
  const Reading reading = measure((const void*)(uintptr_t)extent->address, (size_t)extent->elements, extent->kind);
  if (thread) {
    PyEval_RestoreThread(thread);
  }
  return add_reading(self->peaks, self->scalars, self->bad, &reading);
}

// Scans any tensor at the next index. On a GPU, the caller must keep the tensor alive until the next launch.
static int scan_one(Queue* self, PyObject* tensor) {
  Extent extent;
  const int is_ordinary = describe(self, tensor, &extent);
  if (is_ordinary < 0) {
    return -1;
  }
  if (!is_ordinary) {
    return truth_of(PyObject_CallMethodObjArgs((PyObject*)self, name._scan_alone, tensor, NULL));
  }

  int status;
  if (self->launcher) {
    status = add_entry(self, &extent, PyList_GET_SIZE(self->kinds), 0);
  } else {
    status = scan_on_host(self, &extent);
  }
  if (status < 0) {
    return -1;
  }
  return append_new(self->kinds, PyLong_FromLong(extent.kind));
}

static int scan_list(Queue* self, PyObject* tensors) {
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(tensors); ++index) {
    PyObject* tensor = new_reference(PyList_GET_ITEM(tensors, index));
    const int status = scan_one(self, tensor);
    Py_DECREF(tensor);
    if (status < 0) {
      return -1;
    }
  }
  return 0;
}

// Adds the deferred tensor to the table. Its address is asked for only now, since Paddle may have moved it while the
// next layer ran.
static int add_deferred_entry(Queue* self, int is_covered) {
  Extent extent;
  const int is_ordinary = describe(self, self->deferred, &extent);
  if (is_ordinary <= 0) {
    return is_ordinary;
  }
  if (add_entry(self, &extent, self->deferred_index, is_covered) < 0) {
    return -1;
  }
  if (is_covered) {
    return 0;
  }
  return PyList_SetItem(self->kinds, self->deferred_index, PyLong_FromLong(extent.kind));
}

// Launches the deferred and pending tensors, and after them those in the list `more`, which may be NULL.
static int flush_with(Queue* self, PyObject* more) {
  int status = 0;
  if (self->deferred) {
    status = add_deferred_entry(self, 0);  // no tensor came after it that could cover it
  }
  if (status == 0) {
    status = scan_list(self, self->pending);
  }
  if (status == 0 && more) {
    status = scan_list(self, more);
  }
  if (status == 0) {
    status = launch_table(self);
  }

  self->table.count = 0;
  self->pending_elements = 0;
  Py_CLEAR(self->deferred);
  if (PyList_SetSlice(self->pending, 0, PY_SSIZE_T_MAX, NULL) < 0) {
    return -1;
  }
  return status;
}

// Gives the tensor the next index, and puts off its scan.
static int defer(Queue* self, PyObject* tensor) {
  self->deferred_index = PyList_GET_SIZE(self->kinds);
  self->deferred = new_reference(tensor);
  self->is_covered = 0;
  return append_new(self->kinds, PyLong_FromLong(NOT_MEASURED));
}

// Launches the scan of a large tensor, and after it the deferred scan.
static int launch_large(Queue* self, PyObject* tensor) {
  const uint64_t entries_before = self->table.count;
  if (scan_one(self, tensor) < 0) {
    return -1;
  }
  if (self->table.count == entries_before) {
    return flush_with(self, NULL);  // the Python code took it, so it cannot cover the deferred tensor
  }
  if (launch_table(self) < 0) {
    return -1;
  }

  int status = 0;
  if (self->deferred) {
    status = add_deferred_entry(self, self->is_covered);
  }
  if (status == 0) {
    status = launch_table(self);
  }
  Py_CLEAR(self->deferred);
  return status;
}

static int add_large(Queue* self, PyObject* tensor, int may_defer) {
  if (PyList_GET_SIZE(self->pending) && flush_with(self, NULL) < 0) {
    return -1;
  }
  if (may_defer && !self->deferred) {
    Extent extent;
    const int is_ordinary = describe(self, tensor, &extent);
    if (is_ordinary < 0) {
      return -1;
    }
    if (is_ordinary) {
      return defer(self, tensor);
    }
  }
  return launch_large(self, tensor);
}

static int is_list(PyObject* object) {
  return object && PyList_Check(object);
}

// Returns whether the scanner's Python code has made its containers. If not, it sets an error.
int is_initialised(Queue* self) {
  const int has_results = self->launcher || (is_list(self->peaks) && is_list(self->scalars) && self->bad);
  if (has_results && is_list(self->kinds) && is_list(self->pending)) {
    return 1;
  }
  PyErr_SetString(PyExc_RuntimeError, "the scanner has not begun");
  return 0;
}

int queue_tensor(PyObject* queue, PyObject* tensor, int may_defer) {
  Queue* self = (Queue*)queue;
  if (!is_initialised(self)) {
    return -1;
  }
  if (!self->launcher) {
    return scan_one(self, tensor);
  }

  const Py_ssize_t elements = elements_of(tensor);
  if (elements < 0) {
    return -1;
  }
  if (elements > MAX_PENDING_ELEMENTS) {
    return add_large(self, tensor, may_defer);
  }
  if (PyList_Append(self->pending, tensor) < 0) {
    return -1;
  }
  self->pending_elements += elements;
  if (self->pending_elements > MAX_PENDING_ELEMENTS) {
    return flush_with(self, NULL);
  }
  return 0;
}

int is_deferred(PyObject* queue, PyObject* tensor) {
  return ((Queue*)queue)->deferred == tensor;
}

static PyObject* add(PyObject* self, PyObject* tensor) {
  return none_unless_failed(queue_tensor(self, tensor, 0));
}

static PyObject* add_deferred(PyObject* self, PyObject* tensor) {
  return none_unless_failed(queue_tensor(self, tensor, 1));
}

static PyObject* cover_deferred(Queue* self, PyObject* unused) {
  self->is_covered = 1;
  Py_RETURN_NONE;
}

static PyObject* add_all(Queue* self, PyObject* sequence) {
  if (!is_initialised(self)) {
    return NULL;
  }
  PyObject* tensors = PySequence_List(sequence);
  if (!tensors) {
    return NULL;
  }
  const int status = flush_with(self, tensors);
  Py_DECREF(tensors);
  return none_unless_failed(status);
}

static PyObject* flush(Queue* self, PyObject* unused) {
  if (!is_initialised(self)) {
    return NULL;
  }
  return none_unless_failed(flush_with(self, NULL));
}

static int visit_queue(Queue* self, visitproc visit, void* arg) {
  Py_VISIT(self->kinds);
  Py_VISIT(self->pending);
  Py_VISIT(self->peaks);
  Py_VISIT(self->scalars);
  Py_VISIT(self->bad);
  Py_VISIT(self->launcher);
  Py_VISIT(self->deferred);
  Py_VISIT(self->target_tuple);
  return 0;
}

static int clear_queue(Queue* self) {
  Py_CLEAR(self->kinds);
  Py_CLEAR(self->pending);
  Py_CLEAR(self->peaks);
  Py_CLEAR(self->scalars);
  Py_CLEAR(self->bad);
  Py_CLEAR(self->launcher);
  Py_CLEAR(self->deferred);
  Py_CLEAR(self->target_tuple);
  return 0;
}

static void free_queue(Queue* self) {
  PyObject_GC_UnTrack(self);
  clear_queue(self);
  Py_TYPE(self)->tp_free(self);
}

static PyMemberDef members[] = {
    {"deferred", T_OBJECT, offsetof(Queue, deferred), READONLY, NULL},
    {"_kinds", T_OBJECT_EX, offsetof(Queue, kinds), 0, NULL},
    {"_pending", T_OBJECT_EX, offsetof(Queue, pending), 0, NULL},
    {"_pending_elements", T_PYSSIZET, offsetof(Queue, pending_elements), 0, NULL},
    {"_peaks", T_OBJECT_EX, offsetof(Queue, peaks), 0, NULL},
    {"_scalars", T_OBJECT_EX, offsetof(Queue, scalars), 0, NULL},
    {"_bad", T_OBJECT_EX, offsetof(Queue, bad), 0, NULL},
    {"_all_are_here", T_BOOL, offsetof(Queue, all_are_here), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyMethodDef methods[] = {
    {"add", add, METH_O, NULL},
    {"add_deferred", add_deferred, METH_O, NULL},
    {"cover_deferred", (PyCFunction)cover_deferred, METH_NOARGS, NULL},
    {"add_all", (PyCFunction)add_all, METH_O, NULL},
    {"flush", (PyCFunction)flush, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject QueueType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "nanwatch.native.Queue",
    .tp_basicsize = sizeof(Queue),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_dealloc = (destructor)free_queue,
    .tp_traverse = (traverseproc)visit_queue,
    .tp_clear = (inquiry)clear_queue,
    .tp_members = members,
    .tp_methods = methods,
};
