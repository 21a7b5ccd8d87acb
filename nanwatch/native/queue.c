// Queue: a base class with the twins of Scanner.add, add_behind, add_all and flush, for dense, contiguous, real tensors
// on one device. On the CPU it scans at once, and on a GPU it batches launches. Any other tensor goes to `_scan_alone`.
#include "queue.h"

enum { HOLD_ELEMENTS = 1 << 20 };  // as in scan/cuda.py
enum { LONG_SCAN_BYTES = 1 << 20 };

// As `kind_of` gives it, but NOT_MEASURED for a complex type.
static int ask_for_kind(PyObject* tensor, int* kind) {
  PyObject* answer = call_with(shared.kind_of, tensor);
  *kind = answer == Py_None || !answer ? NOT_MEASURED : (int)PyLong_AsLong(answer);
  const Py_ssize_t width = answer ? number_of(call_with(shared.element_size, tensor)) : -1;
  Py_XDECREF(answer);
  if (width_of(*kind) != width) *kind = NOT_MEASURED;
  return width < 0 ? -1 : 0;
}

// The kind of each type that has been met. Paddle 3 has two enums of types, which use the same numbers.
enum { MAX_TYPES = 64 };
static struct {
  PyTypeObject* enumeration;
  Py_ssize_t number;
  int kind;
} known_types[MAX_TYPES];
static int known_count;

// Asks Paddle for the tensor's type each time, and `kind_of` only for a type that is new.
static int find_kind(PyObject* tensor, int* kind) {
  PyObject* dtype = get_property(shared.dtype, tensor);
  if (!dtype) return -1;
  PyTypeObject* enumeration = Py_TYPE(dtype);
  const Py_ssize_t number = number_of(PyNumber_Long(dtype));
  Py_DECREF(dtype);
  if (number < 0) return -1;
  for (int index = 0; index < known_count; ++index) {
    if (known_types[index].enumeration == enumeration && known_types[index].number == number) {
      *kind = known_types[index].kind;
      return 0;
    }
  }
  if (ask_for_kind(tensor, kind) < 0) return -1;
  if (known_count < MAX_TYPES) {
    known_types[known_count].enumeration = enumeration;
    known_types[known_count].number = number;
    known_types[known_count].kind = *kind;
    ++known_count;
  }
  return 0;
}

static int is_here(Queue* self, PyObject* tensor, uint64_t address) {
  if (self->launcher) return is_on_card(self, address);
  return self->all_are_here ? 1 : truth_of(PyObject_CallMethodObjArgs((PyObject*)self, name._is_here, tensor, NULL));
}

// 1 if the tensor is an ordinary one, whose memory `run` then describes; 0 if not; -1 on an error.
static int describe(Queue* self, PyObject* tensor, Run* run) {
  int status = truth_of(call_with(shared.is_dense, tensor));
  if (status > 0) status = truth_of(call_with(shared.has_memory, tensor));
  if (status > 0) status = truth_of(call_with(shared.is_contiguous, tensor));
  if (status <= 0) return status;
  PyObject* address = call_with(shared.data_ptr, tensor);
  if (!address) return -1;
  run->address = address == Py_None ? 0 : (uintptr_t)PyLong_AsVoidPtr(address);
  Py_DECREF(address);
  if (!run->address) return PyErr_Occurred() ? -1 : 0;
  if (find_kind(tensor, &run->kind) < 0) return -1;
  const Py_ssize_t elements = elements_of(tensor);
  if (elements < 0) return -1;
  run->elements = elements;
  return elements && run->kind != NOT_MEASURED ? is_here(self, tensor, run->address) : 0;
}

static int note_bad(PyObject* bad, Py_ssize_t slot, const Reading* reading) {
  const unsigned long long nan = reading->nan, posinf = reading->posinf, neginf = reading->neginf;
  PyObject* key = PyLong_FromSsize_t(slot);
  PyObject* counts = key ? PyObject_CallFunction(shared.Counts, "KKK", nan, posinf, neginf) : NULL;
  const int status = counts ? PyDict_SetItem(bad, key, counts) : -1;
  Py_XDECREF(key);
  Py_XDECREF(counts);
  return status;
}

int add_reading(PyObject* peaks, PyObject* scalars, PyObject* bad, const Reading* reading) {
  const int is_bad = reading->nan || reading->posinf || reading->neginf;
  if (is_bad && note_bad(bad, PyList_GET_SIZE(peaks), reading) < 0) return -1;
  PyObject* peak = PyFloat_FromDouble(reading->peak);
  if (append_new(peaks, peak) < 0) return -1;
  // Unless it is negative or non-finite, a single element is its own peak, and needs no second object.
  return is_bad || reading->first == -reading->peak ? append_new(scalars, PyFloat_FromDouble(reading->first))
                                                    : PyList_Append(scalars, peak);
}

static int scan_on_host(Queue* self, const Run* run) {
  PyThreadState* thread = run->elements * width_of(run->kind) > LONG_SCAN_BYTES ? PyEval_SaveThread() : NULL;
  const Reading reading = measure((const void*)(uintptr_t)run->address, (size_t)run->elements, run->kind);
  if (thread) PyEval_RestoreThread(thread);
  return add_reading(self->peaks, self->scalars, self->bad, &reading);
}

static int take_run(Queue* self, const Run* run) {
  const int status = self->launcher ? add_entry(self, run, PyList_GET_SIZE(self->kinds), 0) : scan_on_host(self, run);
  return status < 0 ? -1 : append_new(self->kinds, PyLong_FromLong(run->kind));
}

// Give the tensor the next slot. On a GPU the caller keeps it alive until the next launch.
static int take_slot(Queue* self, PyObject* tensor) {
  Run run;
  const int is_ordinary = describe(self, tensor, &run);
  if (is_ordinary < 0) return -1;
  if (!is_ordinary) return truth_of(PyObject_CallMethodObjArgs((PyObject*)self, name._scan_alone, tensor, NULL));
  return take_run(self, &run);
}

static int take_slots(Queue* self, PyObject* tensors) {
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(tensors); ++index) {
    PyObject* tensor = new_reference(PyList_GET_ITEM(tensors, index));
    const int status = take_slot(self, tensor);
    Py_DECREF(tensor);
    if (status < 0) return -1;
  }
  return 0;
}

// Its address is asked for only now, since Paddle may have moved it while the next layer ran.
static int add_waiting(Queue* self, int is_guarded) {
  Run run;
  const int is_ordinary = describe(self, self->waiting, &run);
  if (is_ordinary <= 0) return is_ordinary;
  if (add_entry(self, &run, self->behind_slot, is_guarded) < 0) return -1;
  return is_guarded ? 0 : PyList_SetItem(self->kinds, self->behind_slot, PyLong_FromLong(run.kind));
}

// Launch all that has been put off, with `more` behind it.
static int flush_with(Queue* self, PyObject* more) {
  int status = self->waiting ? add_waiting(self, 0) : 0;  // nothing came after it that could stand guard
  if (status == 0) status = take_slots(self, self->held);
  if (status == 0 && more) status = take_slots(self, more);
  if (status == 0) status = launch_table(self);
  self->table.count = self->held_elements = 0;
  Py_CLEAR(self->waiting);
  return PyList_SetSlice(self->held, 0, PY_SSIZE_T_MAX, NULL) < 0 ? -1 : status;
}

static int add_large(Queue* self, PyObject* tensor, int may_wait) {
  if (PyList_GET_SIZE(self->held) && flush_with(self, NULL) < 0) return -1;
  Run run;
  const int puts_off = may_wait && !self->waiting ? describe(self, tensor, &run) : 0;
  if (puts_off < 0) return -1;
  if (puts_off) {
    self->behind_slot = PyList_GET_SIZE(self->kinds);
    self->waiting = new_reference(tensor);
    self->is_vouched = 0;
    return append_new(self->kinds, PyLong_FromLong(NOT_MEASURED));
  }
  const uint64_t queued = self->table.count;
  if (take_slot(self, tensor) < 0) return -1;
  if (self->table.count == queued) return flush_with(self, NULL);  // it went the slow way, and cannot stand guard
  if (launch_table(self) < 0) return -1;
  int status = self->waiting ? add_waiting(self, self->is_vouched) : 0;
  if (status == 0) status = launch_table(self);
  Py_CLEAR(self->waiting);
  return status;
}

static int is_list(PyObject* object) { return object && PyList_Check(object); }

int has_begun(Queue* self) {
  const int has_results = self->launcher || (is_list(self->peaks) && is_list(self->scalars) && self->bad);
  if (has_results && is_list(self->kinds) && is_list(self->held)) return 1;
  PyErr_SetString(PyExc_RuntimeError, "the scanner has not begun");
  return 0;
}

int queue_tensor(PyObject* queue, PyObject* tensor, int may_wait) {
  Queue* self = (Queue*)queue;
  if (!has_begun(self)) return -1;
  if (!self->launcher) return take_slot(self, tensor);
  const Py_ssize_t elements = elements_of(tensor);
  if (elements > HOLD_ELEMENTS) return add_large(self, tensor, may_wait);
  if (elements < 0 || PyList_Append(self->held, tensor) < 0) return -1;
  self->held_elements += elements;
  return self->held_elements > HOLD_ELEMENTS ? flush_with(self, NULL) : 0;
}

int is_waiting(PyObject* queue, PyObject* tensor) { return ((Queue*)queue)->waiting == tensor; }

static PyObject* add(PyObject* self, PyObject* tensor) { return none_unless_failed(queue_tensor(self, tensor, 0)); }

static PyObject* add_behind(PyObject* self, PyObject* tensor) {
  return none_unless_failed(queue_tensor(self, tensor, 1));
}

static PyObject* vouch(Queue* self, PyObject* unused) {
  self->is_vouched = 1;
  Py_RETURN_NONE;
}

static PyObject* add_all(Queue* self, PyObject* given) {
  if (!has_begun(self)) return NULL;
  PyObject* tensors = PySequence_List(given);
  const int status = tensors ? flush_with(self, tensors) : -1;
  Py_XDECREF(tensors);
  return none_unless_failed(status);
}

static PyObject* flush(Queue* self, PyObject* unused) {
  return has_begun(self) ? none_unless_failed(flush_with(self, NULL)) : NULL;
}

#define OBJECTS(X) X(kinds) X(held) X(peaks) X(scalars) X(bad) X(launcher) X(waiting) X(target_tuple)

static int visit_queue(Queue* self, visitproc visit, void* arg) {
#define VISIT(field) Py_VISIT(self->field);
  OBJECTS(VISIT)
  return 0;
}

static int clear_queue(Queue* self) {
#define CLEAR(field) Py_CLEAR(self->field);
  OBJECTS(CLEAR)
  return 0;
}

static void free_queue(Queue* self) {
  PyObject_GC_UnTrack(self);
  clear_queue(self);
  Py_TYPE(self)->tp_free(self);
}

static PyMemberDef members[] = {
    {"waiting", T_OBJECT, offsetof(Queue, waiting), READONLY, NULL},
    {"_kinds", T_OBJECT_EX, offsetof(Queue, kinds), 0, NULL},
    {"_held", T_OBJECT_EX, offsetof(Queue, held), 0, NULL},
    {"_held_elements", T_PYSSIZET, offsetof(Queue, held_elements), 0, NULL},
    {"_peaks", T_OBJECT_EX, offsetof(Queue, peaks), 0, NULL},
    {"_scalars", T_OBJECT_EX, offsetof(Queue, scalars), 0, NULL},
    {"_bad", T_OBJECT_EX, offsetof(Queue, bad), 0, NULL},
    {"_all_are_here", T_BOOL, offsetof(Queue, all_are_here), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyMethodDef methods[] = {
    {"add", add, METH_O, NULL},
    {"add_behind", add_behind, METH_O, NULL},
    {"vouch", (PyCFunction)vouch, METH_NOARGS, NULL},
    {"add_all", (PyCFunction)add_all, METH_O, NULL},
    {"flush", (PyCFunction)flush, METH_NOARGS, NULL},
    {"connect", (PyCFunction)connect_launcher, METH_VARARGS, NULL},
    {"request_slots", (PyCFunction)request_slots, METH_O, NULL},
    {"has_slots", (PyCFunction)has_slots, METH_NOARGS, NULL},
    {"collect_slots", (PyCFunction)collect_slots, METH_NOARGS, NULL},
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
